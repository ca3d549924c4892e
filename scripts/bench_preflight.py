"""How long `plan` and `rehearse` take on the example jobs, and their memory. Needs Linux and the test harness."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.harness import ROOT, datasets, real_sizes
from tests.harness.nodes import Nodes
from tests.harness.training import argv
from tests.preflight.test_mode import EXAMPLES


def watch(nodes: Nodes) -> float:
    """Until it ends. The peak of all its processes together, with shared pages counted once."""
    launcher, peak = nodes.launchers[0], 0
    while launcher.poll() is None:
        total = 0
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(launcher.pid)
            for process in (family, *family.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
        peak = max(peak, total)
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(10)
    return peak / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = {'chat': datasets.chat_rows(300), 'preferences': datasets.preference_rows(300)}
        for script, (model_name, kind) in EXAMPLES.items():
            model = real_sizes.build(model_name, folder / model_name)
            env = {'MODEL': model['model'], 'DATASET': datasets.write_jsonl(folder / f'{kind}.jsonl', rows[kind])}
            for mode in sys.argv[1:] or ('plan', 'rehearse'):
                start, command = time.monotonic(), ['bash', ROOT / 'examples' / script, *argv({**model, 'model': None})]
                nodes = Nodes(command, ranks=8, env={**env, 'SWIFT_GUARD_MODE': mode, 'MASTER_ADDR': 'node0'})
                peak = watch(nodes)
                print(f'== {mode} {script}: {time.monotonic() - start:.0f} s, {peak:.1f} GB')
                print(nodes.wait().succeeded().output, flush=True)


if __name__ == '__main__':
    main()
