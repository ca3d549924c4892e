import subprocess
import threading
from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch
from swift_guard.patching.temporary import Overlay, swapped

PATCH = Patch(
    'launcher-signals',
    fault='A signal ends the `megatron` command and leaves torchrun and the ranks running, and every crash has exit '
    'code 1.',
    retire_when="ms-swift's launcher passes signals on and outlives its ranks.",
)


@PATCH.wraps('swift.cli.main:cli_main')
def stay_in_charge(original: Callable[..., None], route_mapping: Any = None, is_megatron: bool = False) -> None:
    if not is_megatron or threading.current_thread() is not threading.main_thread():
        return original(route_mapping, is_megatron)
    from swift.cli import main as upstream

    with swapped(upstream, subprocess=Overlay(subprocess, run=_run)):
        original(route_mapping, is_megatron)


def _run(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    from swift_guard.launcher import command

    # By now a YAML file's ENV block has been read.
    return subprocess.CompletedProcess(command, command.run(command)) if PATCH.enabled() else subprocess.run(command)
