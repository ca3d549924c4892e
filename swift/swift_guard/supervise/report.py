"""Failure reports: kept in the run's folder, and shown in the log and by `swift-guard why`."""

import time
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.files import MAX_JSON_BYTES, read_json, write_json
from swift_guard.log import printable
from swift_guard.supervise.remedies import advice_for
from swift_guard.upstream import Json

FOLDER = 'swift_guard_failures'
FORMAT_VERSION = 1
SAME_FAILURE_SECONDS = 120
_BRIEF_LINES = 12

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
        render(report)
        return {**report, 'time': float(report['time']), 'conclusive': report['conclusive'], 'path': str(path)}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SwiftGuardError(f'{path} is damaged or over {MAX_JSON_BYTES >> 20} MiB. Move it away.') from None


def newest(output_dir: Path) -> Report | None:
    """In a run's folder, or in any of the versioned folders under it."""
    folders = [output_dir / FOLDER, *output_dir.glob(f'v[0-9]*/{FOLDER}')]
    paths = sorted((path for folder in folders for path in folder.glob('[0-9]*.json')), key=lambda path: path.name)
    best = None
    for report in map(_read, reversed(paths)):
        best = best or report
        if best['time'] - report['time'] > SAME_FAILURE_SECONDS:
            break
        if report['conclusive'] and (report is best or report['kind'] != 'stall'):
            return report
    return best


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
    if advice := advice_for(f'{verdict}\n{cause.get("error", "")}', report.get('device', '')):
        lines += ['', f'Remedy: {advice}']
    return printable('\n'.join(lines))
