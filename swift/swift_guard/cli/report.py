"""Show where the time of the run in OUTPUT_DIR has gone, and what would save most."""

from pathlib import Path

from swift_guard.cli.output import print_json, say
from swift_guard.errors import SwiftGuardError
from swift_guard.files import drafting
from swift_guard.log import printable
from swift_guard.upstream import Json

_BAR_WIDTH, _MAX_LISTED = 40, 3


def _show(found: Json) -> None:
    from swift_guard.telemetry.reporting import wording

    print(printable(f'{wording.headline(found)}\n{wording.origin(found)}\n{wording.figures(found)}\n'))
    for name, time, share in wording.shares(found):
        print(f'  {name:18}{time:>12} {share:4.0%}  {"#" * round(share * _BAR_WIDTH)}'.rstrip())
    print()
    notes = {
        'note': wording.notes(found),
        'failed': [found['verdict']] if found['verdict'] else [],
        'slow': [each['message'] for each in found['slow_ranks']],
        'skipped': wording.skipped(found),
        'dropped': wording.dropped(found),
        'try': wording.changes(found),
    }
    for label, lines in notes.items():
        for line in lines[:_MAX_LISTED]:
            say(label, line)


def _write(found: Json, path: Path) -> None:
    from swift_guard.telemetry.reporting import page

    try:
        with drafting(path) as draft:
            draft.write_text(page.render(found), encoding='utf-8')
    except (OSError, ValueError) as error:
        reason = getattr(error, 'strerror', error)
        raise SwiftGuardError(f'Cannot write {path}: {reason}. Give --html a file in a writable folder.') from None


def run(as_json: bool, output_dir: Path, html: Path | None) -> int:
    from swift_guard.telemetry.reporting import summary

    found = summary.make(output_dir)
    (print_json if as_json else _show)(found)
    if html:
        _write(found, html)
    return 0
