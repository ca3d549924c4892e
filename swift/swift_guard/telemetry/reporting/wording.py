"""Turn the report's JSON into sentences. The terminal output and the HTML page share them."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from swift_guard.audit import wording as audit_wording
from swift_guard.log import duration
from swift_guard.telemetry.reporting import launches
from swift_guard.telemetry.reporting.summary import NO_EXIT_RECORD
from swift_guard.upstream import Json

_PART_NAMES = {
    launches.START_UP: 'start-up and exit',
    launches.DATA: 'data',
    launches.STEPS: 'steps',
    launches.EVALUATION: 'evaluation',
    launches.SAVES: 'saves',
    launches.LOST_WORK: 'lost work',
    launches.BETWEEN_LAUNCHES: 'between launches',
}
_METRIC_FORMATS = {
    'tokens_per_second': '{:,.0f} tokens per second',
    'mfu': 'MFU {:.1%}',
    'supervised_share': '{:.0%} supervised',
    'padding_share': '{:.0%} padding',
}
_MAX_SPIKES_NAMED = 5


class TimeShare(NamedTuple):
    """One part of the wall time, ready to be shown."""

    part: str  # one of `launches.PARTS`
    name: str
    duration: str
    share: float


def headline(summary: Json) -> str:
    """Return a line such as 'Running at step 40 of 100, after 5 min 2 s. About 7 min 30 s to go.'"""
    status = summary['status']
    if status == NO_EXIT_RECORD:
        status = 'ended with no exit record'
    text = f'{status.capitalize()} at step {summary["step"]:,}'
    if summary['last_step']:
        text += f' of {summary["last_step"]:,.0f}'
    text += f', after {duration(summary["wall_seconds"])}'
    if summary['starts'] > 1:
        text += f', in {summary["starts"]} launches'
    text += '.'
    if summary['eta_seconds']:
        text += f' About {duration(summary["eta_seconds"])} to go.'
    if summary['audit'] and summary['audit']['serious']:
        text += ' The run has a serious fault.'
    return text


def origin(summary: Json) -> str:
    """Return a line that tells which job the report is about."""
    if summary['launched']:
        with contextlib.suppress(OverflowError, OSError, ValueError):  # a damaged timeline can hold any number
            return f'Launched on {time.ctime(summary["launched"])}, in {summary["folder"]}'
    return f'In {summary["folder"]}'


def notes(summary: Json) -> list[str]:
    """List what the report does not know, or leaves out."""
    lines = []
    if summary['status'] == NO_EXIT_RECORD:
        lines.append(
            'The job no longer writes to its files, and it recorded no exit. All its processes may have been killed '
            "at once. See the job's log and the scheduler's log."
        )
    if not summary['time_is_complete']:
        lines.append(
            "The times are incomplete. For a part of this run there is only upstream ms-swift's logging.jsonl, which "
            'leaves out the start-up and counts saves as step time.'
        )
    if summary['audit'] and summary['audit']['assumed_releases']:
        lines.append(
            'The folder does not record every release that the run used, so its faults were judged by the installed '
            'releases. `swift-guard audit` shows the details, and accepts other releases.'
        )
    if summary['later_folder']:
        lines.append(
            f'{Path(summary["later_folder"]).name} holds no log of a training run, and is not in this report. '
            'The job in that folder is still starting, or it ended during start-up: see its console output.'
        )
    return lines


def key_metrics(summary: Json) -> str:
    """Return one line with the first and last loss, the medians of the throughput metrics, and the spikes."""
    phrases = []
    losses = summary['series']['loss']
    if losses:
        _, first_loss = losses[0]
        _, last_loss = losses[-1]
        phrases.append(f'Loss {first_loss:.4g} to {last_loss:.4g}')
    for name, template in _METRIC_FORMATS.items():
        if summary[name] is not None:
            phrases.append(template.format(summary[name]))

    spike_steps = list(dict.fromkeys(f'{spike["step"]:,}' for spike in summary['spikes']))
    if len(spike_steps) > _MAX_SPIKES_NAMED:
        spike_steps = [*spike_steps[:_MAX_SPIKES_NAMED], '...']
    if spike_steps:
        phrases.append(f'loss or gradient norm spikes at step {", ".join(spike_steps)}')

    if not phrases:
        return 'No step has been logged.'
    return '; '.join(phrases) + '.'


def time_shares(summary: Json) -> list[TimeShare]:
    """Return the parts of the wall time that took any time."""
    shares = []
    for part, seconds in summary['time'].items():
        if seconds:
            shares.append(TimeShare(part, _PART_NAMES[part], duration(seconds), seconds / summary['wall_seconds']))
    return shares


def failures(summary: Json) -> list[str]:
    """Return the diagnosis of the last launch's failure as a list, which is empty if there is none."""
    if summary['verdict']:
        return [summary['verdict']]
    return []


def faults(summary: Json) -> list[tuple[str, str]]:
    """Return a label and a description for each wrong result of the run, worst first."""
    if not summary['audit']:
        return []
    lines = []
    for fault in summary['audit']['faults']:
        text = f'{audit_wording.consequence(fault)} {audit_wording.remedy(fault)}'
        lines.append((audit_wording.label(fault), text))
    return lines


def corrections(summary: Json) -> list[str]:
    """Return a line for each patch that has changed the run's result."""
    if not summary['audit']:
        return []
    return audit_wording.corrections(summary['audit']['corrected'])


def slow_ranks(summary: Json) -> list[str]:
    return [slow['message'] for slow in summary['slow_ranks']]


def changes(summary: Json) -> list[str]:
    return [f'Gain up to {duration(change["saves_seconds"])}. {change["change"]}' for change in summary['changes']]


def dropped_rows(summary: Json) -> list[str]:
    """Return a line for each file and reason, such as '7 in train.jsonl: REASON (line 3, 9, ...)'."""
    lines = []
    for group in summary['dropped_rows']['groups']:
        text = f'{group["rows"]:,} in {group["file"]}: {group["reason"]}'
        if group['lines']:
            line_numbers = ', '.join(map(str, group['lines']))
            if group['rows'] > len(group['lines']):
                line_numbers += ', ...'
            text += f' (line {line_numbers})'
        lines.append(text)
    return lines


def skipped_steps(summary: Json) -> list[str]:
    """Return a line for each skipped step, with the dataset rows that may have caused the skip."""
    lines = []
    for skipped in summary['skipped_steps']:
        text = f'Step {skipped["step"]:,}'
        places = [f'{row["file"]}, line {row["line"]}' for row in skipped['suspects'] if row['line']]
        if places:
            text += f'. Check {"; ".join(places)}'
        lines.append(text)
    return lines
