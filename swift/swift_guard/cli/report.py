"""Show where the time of the run in OUTPUT_DIR went, and which changes would save the most time."""

from pathlib import Path

from swift_guard.cli.output import print_json, say
from swift_guard.errors import SwiftGuardError
from swift_guard.files import drafting
from swift_guard.log import printable
from swift_guard.upstream import Json

_BAR_WIDTH = 40  # characters, for all of the wall time
_MAX_ENTRIES_PER_LABEL = 3  # the terminal gets a short summary. --json and --html list more


def _print_summary(summary: Json) -> None:
    """Print the headline, a bar for each part of the wall time, and then the notes and the advice."""
    from swift_guard.telemetry.reporting import wording

    print(printable(wording.headline(summary)))
    print(printable(wording.origin(summary)))
    print(printable(wording.key_metrics(summary)))
    print()
    for part in wording.time_shares(summary):
        bar = '#' * round(part.share * _BAR_WIDTH)
        print(f'  {part.name:18}{part.duration:>12} {part.share:4.0%}  {bar}'.rstrip())
    print()

    for label, text in wording.faults(summary):
        say(label, text)
    for line in wording.corrections(summary):
        say('fixed', line)

    entries_by_label = {
        'note': wording.notes(summary),
        'failed': wording.failures(summary),
        'slow': wording.slow_ranks(summary),
        'skipped': wording.skipped_steps(summary),
        'dropped': wording.dropped_rows(summary),
        'try': wording.changes(summary),
    }
    for label, entries in entries_by_label.items():
        for entry in entries[:_MAX_ENTRIES_PER_LABEL]:
            say(label, entry)


def _write_page(summary: Json, path: Path) -> None:
    """Write the report as an HTML file."""
    from swift_guard.telemetry.reporting import page  # imports matplotlib, which only --html needs

    try:
        with drafting(path) as draft:
            draft.write_text(page.render(summary), encoding='utf-8')
    except (OSError, ValueError) as error:
        reason = getattr(error, 'strerror', error)
        raise SwiftGuardError(f'Cannot write {path}: {reason}. Give --html a file in a writable folder.') from None


def run(as_json: bool, output_dir: Path, html: Path | None) -> int:
    """Run `swift-guard report`, and return its exit code."""
    from swift_guard.telemetry.reporting import summary

    run_summary = summary.make(output_dir)
    if as_json:
        print_json(run_summary)
    else:
        _print_summary(run_summary)
    if html:
        _write_page(run_summary, html)
    return 0
