"""Archive the files that a release of swift-guard writes, so that tests can check that later releases read them.

Usage: python -m scripts.record_release COMMIT

The archive goes to tests/compatibility/releases/. It holds the job of tests/harness/released.py after a crash in step
4, with its checkpoint, its caches and its failure report, and the losses of the same job without the crash.
"""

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

# With CRASH=N, this plugin raises a ZeroDivisionError after N steps.
CRASH_PLUGIN = """
import os
from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer
step = Trainer.train_step
crash_at = int(os.environ.get('CRASH', -1))
Trainer.train_step = lambda self, *args: 1 / 0 if self.state.iteration == crash_at else step(self, *args)
"""


def extract_source(commit: str, destination: Path) -> None:
    archive = subprocess.check_output(['git', 'archive', commit, 'swift'], cwd=ROOT)
    subprocess.run(['tar', '-x', '-C', destination], input=archive, check=True)


def run_job(source: Path, **env: object) -> Nodes:
    """Run the job with the swift-guard whose source is in this folder."""
    variables = {**CPU_ENV, **released.environment(released.WRITTEN_IN), 'PYTHONPATH': source / 'swift', **env}
    return Nodes(['megatron', 'rlhf', *argv(released.flags(released.WRITTEN_IN))], env=variables).wait()


def train_and_crash(source: Path, folder: Path) -> None:
    """Run the job to its end and keep only its losses. Then run it again with the crash, and keep all its files."""
    in_process(tiny_models.build, 'qwen3', folder / 'model')
    datasets.write_jsonl(folder / 'pairs.jsonl', datasets.preference_rows(20))
    (folder / 'plugin.py').write_text(CRASH_PLUGIN)

    run_job(source).succeeded()
    losses = [step['loss'] for step in logged_steps(folder / 'out')]
    (folder / 'losses.json').write_text(json.dumps(losses))
    shutil.rmtree(folder / 'out')

    output = run_job(source, CRASH=3).output
    if 'ZeroDivisionError' not in output:
        sys.exit(f'The job did not crash as planned. Its output was:\n{output}')


def clean_up(folder: Path) -> None:
    """Remove this machine's paths and name from the failure reports, and delete the files that no test reads."""
    for path in folder.glob('out/swift_guard_failures/*'):
        text = path.read_text().replace(str(ROOT), '/project').replace(sys.base_prefix, '/python')
        path.write_text(text.replace(f'({socket.gethostname()})', '(host)'))
    for unused in ('out/runs', 'out/images', '__pycache__'):
        shutil.rmtree(folder / unused, ignore_errors=True)


def main(commit: str) -> None:
    """Write the archive of this commit."""
    folder = released.WRITTEN_IN
    folder.mkdir()
    os.environ['HF_HUB_OFFLINE'] = '1'
    with tempfile.TemporaryDirectory() as source:
        extract_source(commit, Path(source))
        train_and_crash(Path(source), folder)
    clean_up(folder)
    with tarfile.open(released.ARCHIVES / f'{commit}.tar.xz', 'w:xz') as tar:
        tar.add(folder, '.')
    shutil.rmtree(folder)


if __name__ == '__main__':
    main(sys.argv[1])
