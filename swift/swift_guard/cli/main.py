"""The entry point of the `swift-guard` command: declare the subcommands, and run the one that was chosen."""

import argparse
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import swift_guard
from swift_guard import SwiftGuardError, settings
from swift_guard.cli import audit, cache, data, doctor, patches, plan, rehearse, report, verify, why
from swift_guard.cli.output import EXIT_USAGE, surviving_closed_pipes

_EXIT_ERROR = 1
_EXIT_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it

_JOB_USAGE = '%(prog)s [options] [NAME=VALUE ...] megatron COMMAND [CONFIG.yaml] [--flag value ...]'
_DATA_USAGE = '%(prog)s [options] [CONFIG.yaml] --model MODEL --dataset FILE [--flag value ...]'


def main(argv: list[str] | None = None) -> int:
    """Run the `swift-guard` command, and return its exit code."""
    with surviving_closed_pipes():
        return _parse_and_run(argv)


def _parse_and_run(argv: list[str] | None) -> int:
    """Run the chosen subcommand. An expected error is printed without a traceback."""
    parser = build_parser()
    options = _parse(parser, argv)
    if 'run' not in options:  # no subcommand was given
        parser.print_help()
        return EXIT_USAGE
    run = options.pop('run')
    try:
        return run(**options)
    except SwiftGuardError as error:
        print(f'swift-guard: {error}', file=sys.stderr)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED


def _parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> dict[str, Any]:
    """Return the subcommand's function as `run`, together with that function's keyword arguments."""
    namespace, other_words = parser.parse_known_args(argv)
    options = vars(namespace)
    if options.get('run') in (data.run, plan.run, rehearse.run, verify.run):
        # These subcommands take a job's command or flags, so every word that is not their own option is the job's.
        return {**options, 'words': other_words}
    return vars(parser.parse_args(argv))  # exits if there are other words


def _add_command(commands: Any, module: ModuleType, usage: str | None = None) -> argparse.ArgumentParser:
    """Add the subcommand that a module implements, with the option --json, and return its parser."""
    name = module.__name__.rpartition('.')[2]
    # Without allow_abbrev=False, a job's flag could be taken as an abbreviation of the subcommand's own option.
    command = commands.add_parser(
        name, help=module.__doc__, description=module.__doc__, usage=usage, allow_abbrev=False
    )
    command.add_argument('--json', dest='as_json', action='store_true', help='print the result as JSON')
    command.set_defaults(run=module.run)
    return command


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all subcommands. `--help` lists them in this order."""
    parser = argparse.ArgumentParser(
        prog='swift-guard',
        description="swift-guard fixes faults in ms-swift's Megatron training. Train with `megatron ...` as before, "
        'and use the commands below to check a job or to inspect a run.',
    )
    parser.add_argument('--version', action='version', version=f'swift-guard {swift_guard.__version__}')
    commands = parser.add_subparsers(title='commands')

    command = _add_command(commands, audit)
    command.add_argument('paths', nargs='+', type=Path, metavar='PATH', help='a run, or a folder with runs below it')
    command.add_argument(
        '--release',
        action='append',
        default=[],
        type=audit.parse_release,
        metavar='LIBRARY==VERSION',
        help="a release that the runs used, where their folders do not record it (default: this environment's)",
    )

    command = _add_command(commands, plan, _JOB_USAGE)
    devices = settings.PLAN_DEVICE.accepts.replace('`', '')
    command.add_argument('--device', help=f'the device whose memory the job must fit in: {devices}')

    command = _add_command(commands, rehearse, _JOB_USAGE)
    command.add_argument(
        '--max-ranks', type=int, help='the most CPU ranks to start (default: as many as memory allows, up to 32)'
    )

    _add_command(commands, verify, _JOB_USAGE)

    command = _add_command(commands, patches)
    command.add_argument('names', nargs='*', metavar='NAME', help='show only these patches or groups, in detail')
    command.add_argument('--detail', action='store_true', help='show what each patch fixes and what it can do to a job')

    _add_command(commands, doctor)

    command = _add_command(commands, why)
    command.add_argument('output_dir', type=Path, metavar='OUTPUT_DIR', help="the job's --output_dir")
    command.add_argument('--full', '--all', action='store_true', help='show all stack traces and data samples')

    command = _add_command(commands, report)
    command.add_argument('output_dir', type=Path, metavar='OUTPUT_DIR', help="the job's --output_dir")
    command.add_argument('--html', type=Path, metavar='FILE', help='also write an HTML page with charts to this file')

    _add_command(commands, data, _DATA_USAGE)

    command = _add_command(commands, cache)
    command.add_argument('--clear', action='store_true', help='delete every entry of the cache')
    return parser
