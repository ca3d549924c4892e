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
    fault='A signal ends the `megatron` command and leaves torchrun and the ranks running, and every crash has exit '
    'code 1.',
    retire_when="ms-swift's launcher passes signals on and outlives its ranks.",
    contract={'cli_main': 'torchrun runs inside the `megatron` process, not as its child.'},
    stops_job='A signal arrives or the job fails. It then ends the processes that the job has left running.',
    tuned_by=(settings.LEFTOVERS,),
    calls={'swift.cli.main:cli_main': 'subprocess.run'},
    swaps={
        'swift.cli.main': 'subprocess',
        'torch.distributed.elastic.agent.server:SimpleElasticAgent': '_restart_workers',
        'torch.distributed.elastic.multiprocessing.api': '_terminate_process_handler',
    },
)


@PATCH.wraps('swift.cli.main:cli_main')
def stay_in_charge(original: Original[None], route_mapping: object = None, is_megatron: bool = False) -> None:
    if not is_megatron or threading.current_thread() is not threading.main_thread():
        return original(route_mapping, is_megatron)
    with swapped(swift.cli.main, subprocess=Overlay(subprocess, run=_run)):
        original(route_mapping, is_megatron)


@contextmanager
def _steering(on_signal: object, restarting: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    from torch.distributed.elastic.agent.server import SimpleElasticAgent
    from torch.distributed.elastic.multiprocessing import api

    def restart(*args: object, original: Original[None] = SimpleElasticAgent._restart_workers) -> None:
        with restarting():
            original(*args)

    with swapped(api, _terminate_process_handler=on_signal), swapped(SimpleElasticAgent, _restart_workers=restart):
        yield


def _run(words: list[str]) -> CompletedProcess[bytes]:
    from swift_guard.supervision.launcher import command

    # By now a YAML file's ENV block has been read.
    if not PATCH.enabled():
        return subprocess.run(words)
    return CompletedProcess(words, command.run(words, _steering, quiet=patch_named('quiet-console').is_on()))
