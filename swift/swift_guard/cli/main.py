import argparse
import sys
from pathlib import Path

import swift_guard
from swift_guard import SwiftGuardError, settings
from swift_guard.cli import cache, data, doctor, patches, plan, rehearse, report, verify, why
from swift_guard.cli.output import surviving_closed_pipes


def main(argv: list[str] | None = None) -> int:
    """Run the `swift-guard` command, and return its exit code."""
    with surviving_closed_pipes():
        return _parse_and_run(argv)


def _parse_and_run(argv: list[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog='swift-guard', description='ms-swift with its Megatron faults fixed. Train with `megatron ...` as before.'
    )
    parser.add_argument('--version', action='version', version=f'swift-guard {swift_guard.__version__}')
    commands = parser.add_subparsers(title='commands')
    for module in (plan, rehearse, verify, patches, doctor, why, report, data, cache):
        name = module.__name__.rpartition('.')[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.add_argument('--json', dest='as_json', action='store_true', help='print JSON')
        if module in (why, report):
            command.add_argument('output_dir', type=Path, metavar='OUTPUT_DIR')
        if module is patches:
            command.add_argument(
                'names', nargs='*', metavar='NAME', help='show only these patches or groups, in detail'
            )
            command.add_argument('--detail', action='store_true', help="show each patch's fault and effects")
        if module is why:
            command.add_argument('--full', '--all', action='store_true', help='show every stack and sample')
        if module is report:
            command.add_argument('--html', type=Path, metavar='FILE', help='also write a page with charts')
        if module is cache:
            command.add_argument('--clear', action='store_true', help='delete every entry')
        if module is plan:
            command.add_argument('--device', help=settings.PLAN_DEVICE.accepts.replace('`', ''))
        if module is rehearse:
            command.add_argument('--max-ranks', type=int, help='by default as many as memory allows, up to 32')
        if module in (plan, rehearse, verify):
            command.usage = '%(prog)s [options] [NAME=VALUE ...] megatron COMMAND [CONFIG.yaml] [--flag value ...]'
        if module is data:
            command.usage = '%(prog)s [options] [CONFIG.yaml] --model MODEL --dataset FILE [--flag value ...]'
        command.set_defaults(run=module.run)
    known, others = parser.parse_known_args(argv)
    takes_a_job = vars(known).get('run') in (data.run, plan.run, rehearse.run, verify.run)
    options = {**vars(known), 'words': others} if takes_a_job else vars(parser.parse_args(argv))
    if 'run' not in options:
        parser.print_help()
        return 2
    try:
        return options.pop('run')(**options)
    except SwiftGuardError as error:
        print(f'swift-guard: {error}', file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
