"""Upstream's launcher and torchrun, with ranks that run a few lines of Python and need no imports."""

import sys

from tests.harness.nodes import Nodes
from tests.harness.ranks import CPU_ENV

LAUNCHER = "from swift.cli.main import cli_main; cli_main({'sft': 'rank'}, is_megatron=True)"


def launch_source(source, folder, env=None, before='', **layout):
    """Start ranks that run `source` in `folder`. Each launcher runs `before` first."""
    (folder / 'rank.py').write_text(source)
    command = [sys.executable, '-c', f'{before}\n{LAUNCHER}', 'sft']
    return Nodes(command, **layout, env={**CPU_ENV, 'JOB': folder, **(env or {})}, cwd=folder)
