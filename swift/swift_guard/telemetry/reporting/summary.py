"""Build the report of a run as one JSON object. The terminal output and the HTML page are both made from it."""

import contextlib
import itertools
import math
import statistics
import time
from collections import Counter
from pathlib import Path

from swift_guard.audit import runs
from swift_guard.errors import SwiftGuardError
from swift_guard.files import read_json
from swift_guard.run import completion, file_names, owner, report, resume, step_log, timeline
from swift_guard.run.step_log import as_number
from swift_guard.telemetry.reporting import advice, curves, jobs, launches, records
from swift_guard.telemetry.reporting.launches import Launch
from swift_guard.upstream import Json

# The `status` of a job that has no recorded end and no longer writes. Programs match on this released value.
NO_EXIT_RECORD = 'ended without a word'

# These limits keep the report small, whatever the files hold.
MAX_LISTED = 100  # groups of dropped rows, and skipped steps
_MAX_FAILURES_READ = 10_000
_MAX_LINE_NUMBERS = 5  # per group of dropped rows
_MAX_SUSPECTS = 8  # per skipped step
_MAX_TEXT_CHARACTERS = 1000
_MAX_HOST_CHARACTERS = 255

# A job counts as running for this long after its owner file has become stale.
_RUNNING_MARGIN_SECONDS = 60

_MEDIAN_METRICS = ('tokens_per_second', 'supervised_share', 'padding_share', 'mfu')
_RANK_NUMBER_COLUMNS = ('stage', 'work_seconds', 'data_wait_seconds', 'tokens')


def make(output_dir: Path) -> Json:
    """Return the report on the newest job under an --output_dir."""
    if not output_dir.is_dir():
        raise SwiftGuardError(f'{output_dir} is not a folder. Give the folder that the job wrote its output to.')
    failures = _read_failures(output_dir)
    all_launches = jobs.all_launches(output_dir, failures)
    job = jobs.newest_job(all_launches)
    if not job:
        raise SwiftGuardError(
            f"{output_dir} holds no log of a training run. Give the job's output folder. If the nodes do not share "
            'that folder, run this command on the last node, which writes the log. '
            'If the job failed before it began to train, run `swift-guard why` on this folder.'
        )
    diagnosis = _apply_failures(job, failures)
    saves = _saved_steps(job)
    stale_before = _stale_file_cutoff(job, all_launches)
    later_folder = jobs.later_folder_without_log(output_dir, all_launches)
    trained = _last_launch_that_trained(job)
    status = _status(job[-1])
    lines = curves.lines_by_step(job)
    seconds_by_part = _seconds_by_part(job, status, saves)
    ranks, lost_to_lengths = _read_ranks_file(trained.folder, stale_before)

    eta_seconds = None
    if lines and status == 'running':
        eta_seconds = as_number(lines[max(lines)].get('eta_seconds'))

    summary = {
        'folder': str(job[-1].folder),
        'launched': job[0].began,
        'later_folder': str(later_folder) if later_folder else None,
        'status': status,
        'verdict': diagnosis,
        'step': trained.last_step,
        'last_step': as_number(trained.facts.get('last_step')),
        'eta_seconds': eta_seconds,
        'wall_seconds': round(sum(seconds_by_part.values()), 3),
        'time': seconds_by_part,
        'time_is_complete': all(launch.began for launch in job),
        **{name: _median(lines, name) for name in _MEDIAN_METRICS},
        'starts': len(job),
        'restarts': [launch.first_step for launch in job[1:] if launch.began_training],
        'saves': saves,
        **curves.series_and_spikes(lines),
        'ranks': ranks,
        'slow_ranks': _slow_ranks(job),
        'dropped_rows': _dropped_rows(trained.folder, stale_before),
        'skipped_steps': _skipped_steps(job, stale_before),
        'audit': _audit(trained.folder),
    }
    repeated_work = _repeated_work(job, seconds_by_part)
    summary['changes'] = advice.best_changes(
        summary,
        job,
        trained.facts,
        repeated_work=repeated_work,
        lost_to_lengths=lost_to_lengths,
        repeated_share=_median(lines, 'repeated_share') or 0,
    )
    return summary


def _audit(folder: Path) -> Json | None:
    """Return what `swift-guard audit` says about the run, or None if the folder lacks the files for that."""
    try:
        return runs.examine(runs.read(folder, named_releases={})).as_json()
    except runs.NotAudited:
        return None


def _with_next_launch(job: list[Launch]) -> list[tuple[Launch, Launch | None]]:
    """Pair each launch with the launch after it, and the last launch with None."""
    return list(zip(job, [*job[1:], None], strict=True))


def _last_launch_that_trained(job: list[Launch]) -> Launch:
    """Return the last launch that began to train or, if none did, the last launch."""
    for launch in reversed(job):
        if launch.began_training:
            return launch
    return job[-1]


def _read_failures(output_dir: Path) -> list[Json]:
    """Return the failure reports, oldest first. Reports of stalls are left out, because a stall does not end a job."""
    failures = []
    # Reading stops at a damaged report. `swift-guard why` tells the user about that file.
    with contextlib.suppress(SwiftGuardError):
        for failure in itertools.islice(report.newest_first(output_dir), _MAX_FAILURES_READ):
            if failure['kind'] != 'stall':
                failures.append(failure)
    return failures[::-1]


def _failures_of(launch: Launch, next_launch: Launch | None, failures: list[Json]) -> list[Json]:
    """Return the failure reports that this launch wrote, judged by their folder and their time."""
    latest = math.inf
    if next_launch and next_launch.began:
        latest = next_launch.began

    if launch.began:
        earliest = launch.began
    elif next_launch:
        earliest = latest  # the launch has no dates, so no earlier report can be matched to it
    else:
        last_logged = (launch.folder / step_log.FILE_NAME).stat().st_mtime
        earliest = last_logged - report.SAME_FAILURE_SECONDS

    in_folder = [failure for failure in failures if jobs.folder_of(failure) == launch.folder]
    return [failure for failure in in_folder if earliest <= failure['time'] <= latest]


def _apply_failures(job: list[Launch], failures: list[Json]) -> str | None:
    """Move the end of each failed launch to the time of its failure report. Return the last launch's diagnosis."""
    diagnosis = None
    for launch, next_launch in _with_next_launch(job):
        its_failures = _failures_of(launch, next_launch, failures)
        main_failure = report.most_informative(reversed(its_failures))
        diagnosis = None
        if main_failure and launch.outcome != 'finished':
            diagnosis = main_failure['verdict']
            launch.fail_at(its_failures[-1]['time'] if launch.began else launch.ended)
    return diagnosis


def _status(last_launch: Launch) -> str:
    """Return the launch's recorded outcome. Without one, return `running` or NO_EXIT_RECORD, by its files' age."""
    if last_launch.outcome:
        return last_launch.outcome
    write_times = []
    for name in (owner.FILE_NAME, timeline.FILE_NAME, step_log.FILE_NAME):
        path = last_launch.folder / name
        if path.exists():
            write_times.append(path.stat().st_mtime)
    seconds_since_write = time.time() - max(write_times)
    if seconds_since_write < owner.SILENT_BEATS * owner.BEAT_SECONDS + _RUNNING_MARGIN_SECONDS:
        return 'running'
    return NO_EXIT_RECORD


def _stale_file_cutoff(job: list[Launch], all_launches: list[Launch]) -> float | None:
    """Return the time before which a file belongs to an earlier job, or None if no earlier job used the folder.

    File times are unreliable, so they are used only where nothing else tells two jobs' files apart.
    """
    launches_in_folder = [launch for launch in all_launches if launch.folder == job[0].folder]
    if launches_in_folder[0] is job[0]:
        return None
    return job[0].began


def _written_before(path: Path, cutoff: float | None) -> bool:
    """Return whether the file was last written before this time, and so by an earlier job in the same folder."""
    if cutoff is None:
        return False
    try:
        return path.stat().st_mtime < cutoff
    except OSError:
        return False


def _saved_steps(job: list[Launch]) -> list[int]:
    """Return the steps of the job's checkpoints, from the timeline and from the checkpoint folders that exist."""
    steps = set()
    for launch in job:
        steps.update(launch.saves)
    for folder in {launch.folder for launch in job if launch.began_training}:
        for path in resume.checkpoints_in(folder):
            step = completion.step_of(path)
            if step and not _written_before(path, job[0].began) and not completion.is_unfinished(path):
                steps.add(step)
    return sorted(steps)


def _seconds_by_part(job: list[Launch], status: str, saves: list[int]) -> dict[str, float]:
    """Split the job's wall time into the parts of `launches.PARTS`."""
    last_kept_step = job[-1].last_step
    if status not in ('running', 'finished', 'stopped'):
        # After a failure, only the training up to the last checkpoint is kept.
        last_kept_step = max(saves, default=0)

    totals: Counter[str] = Counter()
    # Go backwards, because a later resume decides how much of a launch's training was kept.
    for launch, next_launch in reversed(_with_next_launch(job)):
        if next_launch and next_launch.first_step is not None:
            last_kept_step = min(last_kept_step, next_launch.first_step)
        totals.update(launch.seconds_by_part(last_kept_step))
        if next_launch and next_launch.began and launch.began:
            totals.update({launches.BETWEEN_LAUNCHES: max(0, next_launch.began - launch.ended)})
    return {part: round(totals[part], 3) for part in launches.PARTS}


def _repeated_work(job: list[Launch], seconds_by_part: dict[str, float]) -> float:
    """Return the seconds of lost work that more frequent saves could have kept. The time of a hang is not included."""
    after_last_record = 0.0
    for launch in job:
        for interval in launch.intervals:
            if interval.part == launches.LOST_WORK:
                after_last_record += interval.seconds
    return seconds_by_part[launches.LOST_WORK] - after_last_record


def _median(lines: dict[int, Json], name: str) -> float | None:
    """Return the median of a logged metric, or None if it was never logged."""
    values = []
    for line in lines.values():
        value = as_number(line.get(name))
        if value is not None:
            values.append(value)
    return statistics.median(values) if values else None


def _as_text(value: object) -> str:
    return str(value)[:_MAX_TEXT_CHARACTERS]


def _read_ranks_file(folder: Path, stale_before: float | None) -> tuple[list[Json], float]:
    """Read swift_guard_ranks.json. Return an entry per rank, and the fraction of a step lost to uneven lengths."""
    path = folder / timeline.RANKS_FILE_NAME
    if _written_before(path, stale_before):
        return [], 0
    content = read_json(path) or {}
    records.require_known_format(content, path)
    columns = []
    for name in ('host', *_RANK_NUMBER_COLUMNS):
        if not isinstance(content.get(name), list):
            return [], 0
        columns.append(content[name])

    ranks = []
    for rank, (host, *numbers) in enumerate(zip(*columns, strict=False)):
        entry: Json = {'rank': rank, 'host': str(host)[:_MAX_HOST_CHARACTERS]}
        for name, value in zip(_RANK_NUMBER_COLUMNS, numbers, strict=True):
            entry[name] = as_number(value) or 0
        ranks.append(entry)
    return ranks, as_number(content.get('lost_to_lengths')) or 0


def _slow_rank_entry(event: Json) -> Json:
    """Copy the known fields of a `slow` event, each with the right type."""
    ranks = [event['rank']]
    if isinstance(event.get('ranks'), list):
        ranks = [rank for rank in event['ranks'] if as_number(rank) is not None]
    entry = {'rank': event['rank'], 'ranks': ranks}
    for name in ('factor', 'step'):
        entry[name] = as_number(event.get(name)) or 0
    for name in ('host', 'cause', 'message', 'remedy'):
        entry[name] = _as_text(event.get(name, ''))
    return entry


def _slow_ranks(job: list[Launch]) -> list[Json]:
    """Return the latest event for each slow rank and cause."""
    latest = {}
    for launch in job:
        for event in launch.slow_rank_events:
            if as_number(event.get('rank')) is not None:
                latest[event['rank'], str(event.get('cause'))] = event
    return [_slow_rank_entry(event) for event in latest.values()]


def _dropped_rows(folder: Path, stale_before: float | None) -> Json:
    """Count the dataset rows that were dropped, by file and reason."""
    path = folder / file_names.DROPPED_ROWS
    if _written_before(path, stale_before):
        return {'rows': 0, 'groups': []}
    counts: Counter[tuple[str, str]] = Counter()
    line_numbers: dict[tuple[str, str], list[object]] = {}
    for row in records.read_lines(path):
        group = (_as_text(row.get('file')), _as_text(row.get('reason')))
        counts[group] += 1
        if counts[group] <= _MAX_LINE_NUMBERS and as_number(row.get('line')):
            line_numbers.setdefault(group, []).append(row['line'])

    groups = []
    for group, count in counts.most_common(MAX_LISTED):
        file, reason = group
        groups.append({'file': file, 'reason': reason, 'rows': count, 'lines': line_numbers.get(group, [])})
    return {'rows': counts.total(), 'groups': groups}


def _suspects(rows: list[object]) -> list[Json]:
    """Return the file and line of the rows that may have caused a step to be skipped."""
    suspects = []
    for row in rows:
        if isinstance(row, dict) and row.get('suspect'):
            suspects.append({'file': _as_text(row.get('file')), 'line': as_number(row.get('line'))})
    return suspects[:_MAX_SUSPECTS]


def _skipped_steps(job: list[Launch], stale_before: float | None) -> list[Json]:
    """Return the steps that were skipped because their gradient was not finite."""
    by_step = {}
    for folder in dict.fromkeys(launch.folder for launch in job):
        path = folder / file_names.SKIPPED_STEPS
        if _written_before(path, stale_before):
            continue
        for line in records.read_lines(path):
            step = as_number(line.get('step'))
            if step and isinstance(line.get('rows'), list):
                by_step[step] = {'step': step, 'suspects': _suspects(line['rows'])}
    return list(by_step.values())[:MAX_LISTED]
