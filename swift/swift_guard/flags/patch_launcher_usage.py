"""launcher-usage: refuse an unknown command or flag before any rank starts, and make `megatron --help` work.

Upstream: `swift.cli.main.cli_main` looks up the first word in a dictionary of commands, and passes all other words to
the ranks without checking them. Each rank parses the flags after it has imported Megatron.

Problem: `megatron` alone ends in an IndexError. `megatron --help` and a mistyped command end in a KeyError. A mistyped
flag is found only after every rank has started.

Fix: check the command line in the launcher. For a mistake, print what is wrong and the nearest valid name, and exit
with code 2. usage.py has the texts and finds the unknown flags.
"""

import os
import sys
from typing import Any, NoReturn

from swift_guard import SwiftGuardError, settings
from swift_guard.flags import usage
from swift_guard.patching import Patch
from swift_guard.upstream import Original, swift

PATCH = Patch(
    group='convenience',
    fault='`megatron` alone, `megatron --help` and a mistyped command each end in a traceback. A mistyped flag is '
    'found only after every rank has started.',
    report='https://github.com/modelscope/ms-swift/issues/5737',
    retire_when="ms-swift's launcher checks its command line before it starts the ranks.",
    stops_job='The command or a flag is unknown, or the YAML or JSON file cannot be read.',
    needs={'swift.cli.main': 'parse_yaml_args'},
)

_HELP_FLAGS = ('-h', '--help')
_USAGE_ERROR = 2  # the exit code that argparse uses


@PATCH.wraps('swift.cli.main:cli_main')
def check_command_line(original: Original[None], route_mapping: Any = None, is_megatron: bool = False) -> None:
    if is_megatron:
        words = sys.argv[1:]
        _check_command(words, route_mapping)
        _check_flags(words[0], words[1:])
    original(route_mapping, is_megatron)


def _exit_with_usage_error(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(_USAGE_ERROR)


def _check_command(words: list[str], commands: dict[str, str]) -> None:
    """Print the usage and exit, unless the first word is one of upstream's commands."""
    if not words:
        _exit_with_usage_error(usage.TEXT)
    if words[0] in _HELP_FLAGS:
        print(usage.TEXT)
        raise SystemExit(0)
    if words[0] not in commands:
        command = words[0][: usage.MAX_FLAG_LENGTH]
        suggestion = settings.did_you_mean(command, commands)
        _exit_with_usage_error(f'megatron: There is no command {command!r}.{suggestion}\n\n{usage.TEXT}')


def _check_flags(command: str, words: list[str]) -> None:
    """Exit if the words after the command have an unknown flag, or name a config file that cannot be read."""
    if any(word in _HELP_FLAGS for word in words):
        # Without these variables upstream starts one process, so the help is printed once and not by every rank.
        os.environ.pop('NPROC_PER_NODE', None)
        os.environ.pop('NNODES', None)
        return
    if '--use_ray' in words:  # Ray jobs have a parser of their own
        return
    try:
        words = usage.expand_config_file(words, swift.cli.main.parse_yaml_args)
    except SwiftGuardError as error:
        _exit_with_usage_error(f'megatron {command}: {error}')
    mistakes = usage.describe_unknown_flags(words, usage.known_flags(command))
    if mistakes:
        _exit_with_usage_error('\n'.join(f'megatron {command}: {mistake}' for mistake in mistakes))
