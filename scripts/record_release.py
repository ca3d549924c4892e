"""Store what a release of ours writes, for the tests of later ones: python -m scripts.record_release COMMIT"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.harness import ROOT, datasets, released, tiny_models
from tests.harness.nodes import Nodes
from tests.harness.ranks import CPU_ENV, in_process
from tests.harness.training import argv, logged_steps

CRASH = """
import os
from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer
step = Trainer.train_step
crash_at = int(os.environ.get('CRASH', -1))
Trainer.train_step = lambda self, *args: 1 / 0 if self.state.iteration == crash_at else step(self, *args)
"""


def run_job(source: Path, **env: object) -> Nodes:
    variables = {**CPU_ENV, **released.environment(released.WRITTEN_IN), 'PYTHONPATH': source / 'swift', **env}
    return Nodes(['megatron', 'rlhf', *argv(released.flags(released.WRITTEN_IN))], env=variables).wait()


def main(commit: str) -> None:
    folder = released.WRITTEN_IN
    folder.mkdir()
    os.environ['HF_HUB_OFFLINE'] = '1'
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(['git', 'archive', commit, 'swift'], cwd=ROOT)
        subprocess.run(['tar', '-x', '-C', source], input=archive, check=True)
        in_process(tiny_models.build, 'qwen3', folder / 'model')
        datasets.write_jsonl(folder / 'pairs.jsonl', datasets.preference_rows(20))
        (folder / 'plugin.py').write_text(CRASH)
        run_job(Path(source)).succeeded()
        (folder / 'losses.json').write_text(json.dumps([step['loss'] for step in logged_steps(folder / 'out')]))
        shutil.rmtree(folder / 'out')
        if 'ZeroDivisionError' not in (output := run_job(Path(source), CRASH=3).output):
            sys.exit(output)
    for path in folder.glob('out/swift_guard_failures/*'):  # they quote this machine
        text = path.read_text().replace(str(ROOT), '/project').replace(sys.base_prefix, '/python')
        path.write_text(text.replace(f'({socket.gethostname()})', '(host)'))
    for unused in ('out/runs', 'out/images', '__pycache__'):
        shutil.rmtree(folder / unused, ignore_errors=True)
    with tarfile.open(released.ARCHIVES / f'{commit}.tar.xz', 'w:xz') as tar:
        tar.add(folder, '.')
    shutil.rmtree(folder)


if __name__ == '__main__':
    main(sys.argv[1])
