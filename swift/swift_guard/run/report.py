"""Failure reports: kept in the run's folder, and shown in the log and by `swift-guard why`."""

import contextlib
import itertools
import re
import textwrap
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.files import MAX_JSON_BYTES, read_json, write_json
from swift_guard.log import printable
from swift_guard.run.remedies import advice_for
from swift_guard.upstream import Json

FOLDER = 'swift_guard_failures'
FORMAT_VERSION = 1
SAME_FAILURE_SECONDS = 120
_BRIEF_LINES = 12
SCREEN_LINES, SCREEN_WIDTH, _MAX_REPEATS = 24, 120, 20

Report = Json


def stamped(verdict: Report, rank: int, *, conclusive: bool) -> Report:
    """Not conclusive: written by a rank that was cut off, and knows only that."""
    name = f'{time.strftime("%Y%m%d-%H%M%S", time.gmtime())}-{verdict["kind"]}-{rank}.json'
    return {'format_version': FORMAT_VERSION, 'name': name, 'time': time.time(), 'conclusive': conclusive, **verdict}


def save(report: Report, output_dir: str) -> None:
    write_json(Path(output_dir, FOLDER, report['name']), report)


def _read(path: Path) -> Report:
    try:
        report = read_json(path) or {}
        if report['format_version'] > FORMAT_VERSION:
            raise SwiftGuardError(f'{path} was written by a newer swift-guard. Upgrade it.')
        render(report), on_a_screen(report)
        return {**report, 'time': float(report['time']), 'conclusive': report['conclusive'], 'path': str(path)}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SwiftGuardError(f'{path} is damaged or over {MAX_JSON_BYTES >> 20} MiB. Move it away.') from None


def newest_first(output_dir: Path) -> Iterator[Report]:
    """In a run's folder, or in any of the versioned folders under it."""
    folders = [output_dir / FOLDER, *output_dir.glob(f'v[0-9]*/{FOLDER}')]
    paths = (path for folder in folders for path in folder.glob('[0-9]*.json'))
    return map(_read, sorted(paths, key=lambda path: path.name, reverse=True))


def _step(report: Report) -> int:
    return (report['cause'] or {}).get('step', 0)


def with_repeats(report: Report, output_dir: Path, before: float) -> Report:
    """Adds how many starts in a row have ended at this step. This one began at `before`."""
    folder = output_dir.parent if re.match(r'v\d+-\d', output_dir.name) else output_dir
    repeats = 1
    with contextlib.suppress(SwiftGuardError):
        ends = (each for each in newest_first(folder) if each['conclusive'] and each['kind'] != 'stall')
        earlier = itertools.islice((each for each in ends if each['time'] < before), _MAX_REPEATS)
        repeats += len(list(itertools.takewhile(lambda each: _step(each) == _step(report) != 0, earlier)))
    return report if report['kind'] == 'stall' else {**report, 'repeats': repeats}


def most_telling(reports: Iterable[Report]) -> Report | None:
    """Choose among the reports of one launch, given newest first. `why` and `report` both use this choice.

    A rank that was cut off reports only that, so a conclusive report from shortly before it says more.
    """
    best = None
    for report in reports:
        best = best or report
        if best['time'] - report['time'] > SAME_FAILURE_SECONDS:
            break
        if report['conclusive'] and (report is best or report['kind'] != 'stall'):
            return report
    return best


def newest(output_dir: Path, launched: float = 0) -> Report | None:
    """Return the report of the latest failure. One from after the time `launched` is preferred to any before it."""
    since_the_launch = itertools.takewhile(lambda each: each['time'] >= launched, newest_first(output_dir))
    return most_telling(since_the_launch) or most_telling(newest_first(output_dir))


def render(report: Report, *, brief: bool = False) -> str:
    """`brief` is for the log, where Python prints tracebacks itself."""
    verdict, cause = report['verdict'], report['cause'] or {}
    lines = [verdict]
    if cause.get('error'):
        lines += [] if brief else ['', cause['error'].partition('\n')[2].rstrip()]
    elif cause:
        stack = cause['stack'].splitlines()
        lines += ['', f'Stack of rank {cause["rank"]}, innermost first:', *stack[: _BRIEF_LINES if brief else None]]
    if cause.get('batch'):
        batch = cause['batch'].splitlines()
        lines += ['', 'Its micro-batches in this step, newest last:', *batch[-2 if brief else 0 :]]
    for group in [] if brief else report['others']:
        stack = group['stack'].splitlines()[:_BRIEF_LINES]
        lines += ['', f'Rank {group["ranks"]}: {group["doing"]}, {group["when"]}', *stack]
    return printable('\n'.join([*lines, *(line for each in _conclusions(report) for line in ('', each))]))


def _conclusions(report: Report) -> Iterator[str]:
    if (repeats := report.get('repeats', 1)) > 1:
        yield (
            f'It has failed at step {_step(report)} in each of its last {repeats} starts, so another will not get '
            'past it. A resume repeats the same rows: look at those of that step.'
        )
    words = f'{report["verdict"]}\n{(report["cause"] or {}).get("error", "")}'
    if advice := advice_for(words, report.get('device', '')):
        yield f'Remedy: {advice}'


def last_words(report: Report, ending: str) -> str:
    """For the end of the log."""
    return printable('\n'.join([f'The job has failed: {report["verdict"]}', *_conclusions(report)]) + ending)


def on_a_screen(report: Report) -> str:
    """The verdict and the remedy, and of the rest what there is room for."""
    cause, conclusions = report['cause'] or {}, list(_conclusions(report))
    first, last = (
        textwrap.wrap(printable(' '.join(each)), SCREEN_WIDTH) for each in ([report['verdict']], conclusions)
    )
    frames = [line for line in cause.get('error', '').splitlines() if line.startswith('  File ')][::-1]
    frames = frames or cause.get('stack', '').splitlines()
    parts = {
        f'Stack of rank {cause.get("rank")}, innermost first:': [
            re.sub(r'"[^"]*-packages/', '"', each) for each in frames
        ],
        'Its newest micro-batch:': cause.get('batch', '').splitlines()[-1:],
        'The others:': [f'  rank {each["ranks"]}: {each["doing"]}, {each["when"]}' for each in report['others'][:3]],
    }
    first, parts = first[:6], {title: lines for title, lines in parts.items() if lines}
    room = SCREEN_LINES - 4 - len(first) - len(last) - len(parts) - sum(map(len, list(parts.values())[1:]))
    middle = [line for title, lines in parts.items() for line in (title, *lines[: max(3, room)])]
    clipped = (
        line if len(line) <= SCREEN_WIDTH else f'{line[: SCREEN_WIDTH - 3]}...' for line in map(printable, middle)
    )
    return '\n'.join([*first, '', *clipped, *([''] if last else []), *last])
