import os
import sys
from typing import Any, NoReturn

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Patch
from swift_guard.upstream import Original, swift

PATCH = Patch(
    group='convenience',
    fault='`megatron`, `megatron --help` and a mistyped command end in a traceback, and a mistyped flag is found only '
    'after every rank has started.',
    report='https://github.com/modelscope/ms-swift/issues/5737',
    retire_when="ms-swift's launcher parses its command line.",
    stops_job='The command or a flag is unknown.',
    needs={'swift.cli.main': 'parse_yaml_args'},
)
_HELP = ('-h', '--help')


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(2)


@PATCH.wraps('swift.cli.main:cli_main')
def check_the_command_line(original: Original[None], route_mapping: Any = None, is_megatron: bool = False) -> None:
    if is_megatron:
        _check(sys.argv[1:], route_mapping)
    original(route_mapping, is_megatron)


def _check(words: list[str], commands: dict[str, str]) -> None:

    from swift_guard.flags import usage

    if not words:
        _refuse(usage.TEXT)
    command, *flags = words
    if command in _HELP:
        print(usage.TEXT)
        raise SystemExit(0)
    if command not in commands:
        command = command[: usage.MAX_FLAG_LENGTH]
        _refuse(f'megatron: There is no command {command!r}.{settings.did_you_mean(command, commands)}\n\n{usage.TEXT}')
    if any(word in _HELP for word in flags):
        for variable in ('NPROC_PER_NODE', 'NNODES'):  # once, not by every rank
            os.environ.pop(variable, None)
        return
    if '--use_ray' in flags:  # Ray jobs have a parser of their own
        return
    try:
        flags = usage.expanded(flags, swift.cli.main.parse_yaml_args)
    except SwiftGuardError as error:
        _refuse(f'megatron {command}: {error}')
    if mistakes := usage.mistakes(flags, usage.known_flags(command)):
        _refuse('\n'.join(f'megatron {command}: {mistake}' for mistake in mistakes))
