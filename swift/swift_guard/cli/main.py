import argparse
import sys
from pathlib import Path

import swift_guard
from swift_guard.cli import cache, data, doctor, patches, why
from swift_guard.errors import SwiftGuardError


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog='swift-guard',
        description='ms-swift with its Megatron faults fixed. Train with `megatron ...` as before.',
    )
    parser.add_argument('--version', action='version', version=f'swift-guard {swift_guard.__version__}')
    commands = parser.add_subparsers(title='commands')
    for name, module in (('patches', patches), ('doctor', doctor), ('why', why), ('data', data), ('cache', cache)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.add_argument('--json', dest='as_json', action='store_true', help='print JSON')
        if module is why:
            command.add_argument('output_dir', type=Path, metavar='OUTPUT_DIR')
        if module is cache:
            command.add_argument('--clear', action='store_true', help='delete every entry')
        command.set_defaults(run=module.run)
    known, others = parser.parse_known_args(argv)
    options = {**vars(known), 'flags': others} if vars(known).get('run') is data.run else vars(parser.parse_args(argv))
    if 'run' not in options:
        parser.print_help()
        return 2
    try:
        return options.pop('run')(**options)
    except SwiftGuardError as error:
        print(f'swift-guard: {error}', file=sys.stderr)
        return 1
