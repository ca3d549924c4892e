"""Save, find and format failure reports.

The watchdogs write a report to OUTPUT_DIR/swift_guard_failures/ after a crash, a hang or a stall. It is shown in the
log, and later by `swift-guard why`. A report is a JSON object whose main keys are:

    kind        `failure`, `hang`, `overdue`, or `stall`, which is only a warning
    verdict     the diagnosis, in a sentence or two
    cause       the status of the rank that is to blame, or None
    others      the other ranks, in groups
    conclusive  False if the writer had lost the rendezvous store, and knew nothing else
"""

import contextlib
import itertools
import re
import textwrap
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from swift_guard.errors import SwiftGuardError
from swift_guard.files import MAX_JSON_BYTES, read_json, write_json
from swift_guard.log import printable
from swift_guard.run import kept_activations
from swift_guard.run.remedies import advice_for
from swift_guard.upstream import Json

FOLDER = 'swift_guard_failures'
FORMAT_VERSION = 1
# Reports that were written within this time of each other describe the same failure.
SAME_FAILURE_SECONDS = 120
_MAX_EARLIER_FAILURES = 20

_SHORT_STACK_LINES = 12
_BRIEF_MICRO_BATCHES = 2

# The summary must fit on a screen of this size.
SCREEN_LINES = 24
SCREEN_WIDTH = 120
_RESERVED_SCREEN_LINES = 4  # two blank lines, and the lines that `swift-guard why` prints before and after the summary
_MAX_DIAGNOSIS_LINES = 6
_MIN_SECTION_LINES = 3
_MAX_GROUPS_IN_SUMMARY = 3

Report = Json


# Writing.


def with_metadata(findings: Report, rank: int, *, conclusive: bool) -> Report:
    """Return a complete report: the findings, with a format version, a file name and the time."""
    # The file name starts with the time in UTC, so that the names sort in the order of writing.
    timestamp = time.strftime('%Y%m%d-%H%M%S', time.gmtime())
    return {
        'format_version': FORMAT_VERSION,
        'name': f'{timestamp}-{findings["kind"]}-{rank}.json',
        'time': time.time(),
        'conclusive': conclusive,
        **findings,
    }


def with_repeats(report: Report, output_dir: Path, before: float) -> Report:
    """Return the report with `repeats`: the number of consecutive launches that have failed at this step.

    `before` is the time at which the current launch began.
    """
    if report['kind'] == 'stall':
        return report

    search_dir = folder_of_all_launches(output_dir)
    earlier_failures = 0
    with contextlib.suppress(SwiftGuardError):  # an old report that is damaged must not prevent the new report
        earlier_failures = _count_failures_at_step(_failed_step(report), search_dir, before)
    return {**report, 'repeats': earlier_failures + 1}


def _count_failures_at_step(step: int, output_dir: Path, before: float) -> int:
    """Count the failures at this step, going back from the time `before` until there is a failure at another step."""
    if step == 0:  # the step is unknown, or training had not begun
        return 0
    count = 0
    for report in newest_first(output_dir):
        if not report['conclusive'] or report['kind'] == 'stall' or report['time'] >= before:
            continue
        if _failed_step(report) != step:
            break
        count += 1
        if count == _MAX_EARLIER_FAILURES:
            break
    return count


def _cause_of(report: Report) -> Json:
    """Return the status of the rank that is to blame, or an empty dict if no rank is."""
    return report['cause'] or {}


def _failed_step(report: Report) -> int:
    return _cause_of(report).get('step', 0)


def save(report: Report, output_dir: str) -> None:
    write_json(Path(output_dir, FOLDER, report['name']), report)


# Finding.


def folder_of_all_launches(output_dir: Path) -> Path:
    """Return the folder in which `newest_first` also finds the reports of this launch's predecessors."""
    # With --add_version, each launch has its own folder such as `v3-20260101-120000`, next to the earlier folders.
    if re.match(r'v\d+-\d', output_dir.name):
        return output_dir.parent
    return output_dir


def newest_first(output_dir: Path) -> Iterator[Report]:
    """Return the reports in a run's folder and in its version folders. Each file is read only when it is reached."""
    folders = [output_dir / FOLDER, *output_dir.glob(f'v[0-9]*/{FOLDER}')]
    paths: list[Path] = []
    for folder in folders:
        paths += folder.glob('[0-9]*.json')
    paths.sort(key=lambda path: path.name, reverse=True)
    return map(_read, paths)


def _read(path: Path) -> Report:
    """Read a report and add its `path`. Raise SwiftGuardError if it is damaged or is from a newer release."""
    try:
        report = read_json(path) or {}
        if report['format_version'] > FORMAT_VERSION:
            raise SwiftGuardError(f'{path} was written by a newer swift-guard. Upgrade swift-guard to read it.')
        # Formatting the report checks that the keys exist and have the right types, so that callers need not.
        render(report)
        render_summary(report)
        return {**report, 'time': float(report['time']), 'conclusive': report['conclusive'], 'path': str(path)}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SwiftGuardError(
            f'The failure report {path} is damaged, or is larger than {MAX_JSON_BYTES >> 20} MiB, or cannot be opened. '
            'Move the file to another folder, so that the other reports can be read.'
        ) from None


def most_informative(reports: Iterable[Report]) -> Report | None:
    """Return the most informative of one launch's reports, which must be given newest first.

    That is the newest report, unless it is not conclusive. A conclusive report of the same failure is then preferred.
    `swift-guard why` and `swift-guard report` both use this function, so they show the same diagnosis.
    """
    newest_report = None
    for report in reports:
        if newest_report is None:
            newest_report = report
            if report['conclusive']:
                return report
        elif newest_report['time'] - report['time'] > SAME_FAILURE_SECONDS:
            break
        elif report['conclusive'] and report['kind'] != 'stall':
            return report
    return newest_report


def newest(output_dir: Path, launched: float = 0) -> Report | None:
    """Return the report of the latest failure, or None. A report from after the time `launched` is preferred."""
    reports_since_launch = itertools.takewhile(lambda report: report['time'] >= launched, newest_first(output_dir))
    return most_informative(reports_since_launch) or most_informative(newest_first(output_dir))


# Formatting. A report holds text from the user's data, so all output passes through `printable`.


def render(report: Report, *, brief: bool = False) -> str:
    """Return the report as text. `brief` is for the job's log, where Python prints the traceback anyway."""
    lines = [report['verdict']]
    lines += _describe_cause(_cause_of(report), brief=brief)
    if not brief:
        for group in report['others']:
            lines += ['', f'Rank {group["ranks"]}: {group["doing"]}, {group["when"]}']
            lines += group['stack'].splitlines()[:_SHORT_STACK_LINES]
    for paragraph in _advice_paragraphs(report):
        lines += ['', paragraph]
    return printable('\n'.join(lines))


def _describe_cause(cause: Json, *, brief: bool) -> list[str]:
    """Return the lines with the traceback or stack of the rank that is to blame, and with its micro-batches."""
    lines = []
    if cause.get('error'):
        if not brief:
            _, _, traceback = cause['error'].partition('\n')  # the first line is already part of the diagnosis
            lines += ['', traceback.rstrip()]
    elif cause:
        stack = cause['stack'].splitlines()
        if brief:
            stack = stack[:_SHORT_STACK_LINES]
        lines += ['', f'Stack of rank {cause["rank"]}, innermost first:', *stack]

    if cause.get('batch'):
        micro_batches = cause['batch'].splitlines()
        if brief:
            micro_batches = micro_batches[-_BRIEF_MICRO_BATCHES:]
        lines += ['', "That rank's micro-batches in this step, newest last:", *micro_batches]
    return lines


def _advice_paragraphs(report: Report) -> list[str]:
    """Return what the user should do: a note if the failure keeps repeating, and the remedy if one is known."""
    paragraphs = []
    repeats = report.get('repeats', 1)
    about_kept_activations = kept_activations.advice_for(report)
    if about_kept_activations:  # the next launch spends less, so it need not fail at the same step
        paragraphs.append(about_kept_activations)
    elif repeats > 1:
        paragraphs.append(
            f'The job has failed at step {_failed_step(report)} in each of its last {repeats} launches, so another '
            'launch will probably fail there too. A resume loads the same samples, so check the samples of that step.'
        )

    error = _cause_of(report).get('error', '')
    advice = advice_for(f'{report["verdict"]}\n{error}', report.get('device', ''))
    if advice:
        paragraphs.append(f'Remedy: {advice}')
    return paragraphs


def render_final_message(report: Report, footer: str) -> str:
    """Return the short message that the launcher prints at the end of the log."""
    lines = [f'The job has failed: {report["verdict"]}', *_advice_paragraphs(report)]
    return printable('\n'.join(lines) + footer)


class _Section(NamedTuple):
    title: str
    lines: list[str]


def render_summary(report: Report) -> str:
    """Return a summary that fits on one screen: the diagnosis, the advice, and as many details as there is room for."""
    diagnosis_lines = _wrap(report['verdict'])[:_MAX_DIAGNOSIS_LINES]
    advice_lines = _wrap(' '.join(_advice_paragraphs(report)))
    sections = _summary_sections(report)

    # Only the first section, which is normally the stack, can be long. It gets the lines that remain.
    used_lines = _RESERVED_SCREEN_LINES + len(diagnosis_lines) + len(advice_lines) + len(sections)
    used_lines += sum(len(section.lines) for section in sections[1:])
    max_section_lines = max(_MIN_SECTION_LINES, SCREEN_LINES - used_lines)

    lines = [*diagnosis_lines, '']
    for section in sections:
        lines.append(_clip(section.title))
        lines += [_clip(line) for line in section.lines[:max_section_lines]]
    if advice_lines:
        lines += ['', *advice_lines]
    return '\n'.join(lines)


def _summary_sections(report: Report) -> list[_Section]:
    """Return the details for the summary. Empty sections are left out."""
    cause = _cause_of(report)

    # A traceback has its innermost frame last, and a stack has it first.
    traceback_frames = [line for line in cause.get('error', '').splitlines() if line.startswith('  File ')]
    frames = traceback_frames[::-1] or cause.get('stack', '').splitlines()
    # Remove each path's beginning, up to `site-packages/` or `dist-packages/`.
    frames = [re.sub(r'"[^"]*-packages/', '"', frame) for frame in frames]

    groups = report['others'][:_MAX_GROUPS_IN_SUMMARY]
    group_lines = [f'  rank {group["ranks"]}: {group["doing"]}, {group["when"]}' for group in groups]

    sections = [
        _Section(f'Stack of rank {cause.get("rank")}, innermost first:', frames),
        _Section("That rank's newest micro-batch:", cause.get('batch', '').splitlines()[-1:]),
        _Section('The other ranks:', group_lines),
    ]
    return [section for section in sections if section.lines]


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(printable(text), SCREEN_WIDTH)


def _clip(line: str) -> str:
    """Shorten a line to the width of the screen."""
    line = printable(line)
    if len(line) <= SCREEN_WIDTH:
        return line
    return line[: SCREEN_WIDTH - len('...')] + '...'
