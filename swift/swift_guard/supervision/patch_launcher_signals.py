"""launcher-signals: make the `megatron` command pass signals on, end its ranks and return their exit code.

Upstream: `cli_main` starts torchrun with `subprocess.run`, and exits with torchrun's exit code.

Problem: SIGTERM or SIGKILL ends only the `megatron` process. torchrun and the ranks keep running and hold the devices.
Also, torchrun exits with code 1 after any crash, so a scheduler cannot tell one kind of failure from another.

Fix: run torchrun inside the `megatron` process, with swift-guard's signal handler. Exit with the code of the rank that
failed first. A clean-up process ends whatever the job leaves running. The code is in launcher/.
"""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from subprocess import CompletedProcess

from swift_guard import settings
from swift_guard.patching import Overlay, Patch, patch_named, swapped
from swift_guard.upstream import Original, swift

PATCH = Patch(
    group='supervision',
    fault='A signal ends the `megatron` command but leaves torchrun and the ranks running. Every crash has exit '
    'code 1.',
    retire_when="ms-swift's launcher passes signals on, and does not exit before its ranks.",
    contract={'cli_main': 'torchrun runs inside the `megatron` process, not as its child.'},
    stops_job='A signal arrives or the job fails. The patch then ends the processes that the job has left running.',
    tuned_by=(settings.LEFTOVERS,),
    calls={'swift.cli.main:cli_main': 'subprocess.run'},
    swaps={
        'swift.cli.main': 'subprocess',
        'torch.distributed.elastic.agent.server:SimpleElasticAgent': '_restart_workers',
        'torch.distributed.elastic.multiprocessing.api': '_terminate_process_handler',
    },
)


@PATCH.wraps('swift.cli.main:cli_main')
def supervise_launch(original: Original[None], route_mapping: object = None, is_megatron: bool = False) -> None:
    """Let upstream build the command line, and replace only the `subprocess.run` that executes it."""
    # The `swift` command also uses `cli_main`, and stays as it is. Only the main thread can install signal handlers.
    if not is_megatron or threading.current_thread() is not threading.main_thread():
        return original(route_mapping, is_megatron)
    with swapped(swift.cli.main, subprocess=Overlay(subprocess, run=_run_supervised)):
        original(route_mapping, is_megatron)


def _run_supervised(command_line: list[str]) -> CompletedProcess[bytes]:
    """Run the command line in place of `subprocess.run`."""
    from swift_guard.supervision.launcher import command

    # Check again: by now upstream has applied the ENV block of a YAML file, which may disable this patch.
    if not PATCH.enabled():
        return subprocess.run(command_line)
    quiet = patch_named('quiet-console').is_on()
    exit_code = command.run(command_line, _hook_into_torchrun, quiet=quiet)
    return CompletedProcess(command_line, exit_code)


@contextmanager
def _hook_into_torchrun(
    on_signal: object, around_restart: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Make torchrun use `on_signal` as its signal handler, and restart its ranks inside `around_restart()`."""
    from torch.distributed.elastic.agent.server import SimpleElasticAgent
    from torch.distributed.elastic.multiprocessing import api

    original_restart: Original[None] = SimpleElasticAgent._restart_workers

    def restart_workers(*args: object) -> None:
        with around_restart():
            original_restart(*args)

    with (
        swapped(api, _terminate_process_handler=on_signal),
        swapped(SimpleElasticAgent, _restart_workers=restart_workers),
    ):
        yield
