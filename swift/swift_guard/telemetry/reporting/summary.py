"""Everything that the report says, as JSON."""

import contextlib
import itertools
import statistics
import time
from collections import Counter
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.files import read_json
from swift_guard.run import completion, file_names, owner, report, timeline
from swift_guard.telemetry.reporting import advice, curves, jobs, records, starts
from swift_guard.telemetry.reporting.records import number
from swift_guard.telemetry.reporting.starts import Start
from swift_guard.upstream import Json

MAX_LISTED = 100
_MEANS = ('tokens_per_second', 'supervised_share', 'padding_share', 'mfu')
_COLUMNS = ('host', 'stage', 'work_seconds', 'data_wait_seconds', 'tokens')


def _failures(output_dir: Path) -> list[Json]:
    """Oldest first."""
    found: list[Json] = []
    with contextlib.suppress(SwiftGuardError):  # `why` names a damaged one
        found.extend(
            each for each in itertools.islice(report.newest_first(output_dir), 10_000) if each['kind'] != 'stall'
        )
    return found[::-1]


def _settle(job: list[Start], failures: list[Json]) -> str | None:
    """Extend each launch that was killed or hung until its diagnosis, and return the last launch's diagnosis."""
    diagnosis = None
    for start, following in itertools.zip_longest(job, job[1:]):
        limit = (following and following.began) or float('inf')
        if start.began:
            since = start.began
        elif following:
            since = limit
        else:
            since = (start.folder / records.LOG).stat().st_mtime - report.SAME_FAILURE_SECONDS
        own = [each for each in failures if jobs.folder_of(each) == start.folder and since <= each['time'] <= limit]
        chosen = report.most_telling(reversed(own))
        diagnosis = None
        if chosen and start.outcome != 'finished':
            diagnosis = chosen['verdict']
            start.fail_at(own[-1]['time'] if start.began else start.ended)
    return diagnosis


def _status(last: Start) -> str:
    if last.outcome:
        return last.outcome
    marks = [
        path for name in (owner.FILE_NAME, timeline.FILE_NAME, records.LOG) if (path := last.folder / name).exists()
    ]
    fresh = time.time() - max(path.stat().st_mtime for path in marks) < owner.SILENT_BEATS * owner.BEAT_SECONDS + 60
    return 'running' if fresh else 'ended without a word'


def _predates(path: Path, began: float | None) -> bool:
    """Say whether the file was last written before this time, and so by an earlier job in the same folder."""
    with contextlib.suppress(OSError):
        return began is not None and path.stat().st_mtime < began
    return False


def _saves(job: list[Start]) -> list[int]:
    steps = {step for start in job for step in start.saves}
    for folder in {start.folder for start in job if start.first_step is not None}:
        for path in folder.glob('checkpoint-*'):
            step = completion.step_of(path)
            if step and not _predates(path, job[0].began) and not completion.is_debris(path):
                steps.add(step)
    return sorted(steps)


def _time(job: list[Start], status: str, saves: list[int]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    kept = job[-1].last_step if status in ('running', 'finished', 'stopped') else max(saves, default=0)
    for start, following in reversed(list(itertools.zip_longest(job, job[1:]))):
        if following and following.first_step is not None:
            kept = min(kept, following.first_step)
        totals.update(start.parts(kept))
        if following and following.began and start.began:
            totals.update({starts.DOWN: max(0, following.began - start.ended)})
    return {part: round(totals[part], 3) for part in starts.PARTS}


def _repeated_work(job: list[Start], parts: dict[str, float]) -> float:
    """Return the seconds of lost work that more frequent saves could have kept. A hang is not among them."""
    until_the_end = sum(seconds for start in job for _, part, seconds in start.spent if part == starts.LOST)
    return parts[starts.LOST] - until_the_end


def _ranks(folder: Path, since: float | None) -> tuple[list[Json], float]:
    path = folder / timeline.RANKS_FILE_NAME
    if _predates(path, since):
        return [], 0
    found = read_json(path) or {}
    records.require_known(found, path)
    if not all(isinstance(found.get(name), list) for name in _COLUMNS):
        return [], 0
    rows = enumerate(zip(*(found[name] for name in _COLUMNS), strict=False))
    ranks = [
        {
            'rank': rank,
            'host': str(host)[:255],
            **{name: number(each) or 0 for name, each in zip(_COLUMNS[1:], rest, strict=True)},
        }
        for rank, (host, *rest) in rows
    ]
    return ranks, number(found.get('lost_to_lengths')) or 0


def _slow_ranks(job: list[Start]) -> list[Json]:
    """Each rank and cause once, as it was found last."""
    newest = {
        (event.get('rank'), str(event.get('cause'))): event
        for start in job
        for event in start.slow
        if number(event.get('rank')) is not None
    }
    return [
        {
            'rank': event['rank'],
            'ranks': [each for each in event['ranks'] if number(each) is not None]
            if isinstance(event.get('ranks'), list)
            else [event['rank']],
            **{name: number(event.get(name)) or 0 for name in ('factor', 'step')},
            **{name: str(event.get(name, ''))[:1000] for name in ('host', 'cause', 'message', 'remedy')},
        }
        for event in newest.values()
    ]


def _dropped(folder: Path, since: float | None) -> Json:
    if _predates(folder / file_names.DROPPED_ROWS, since):
        return {'rows': 0, 'groups': []}
    counts: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], list[object]] = {}
    for row in records.lines(folder / file_names.DROPPED_ROWS):
        counts[key := (str(row.get('file'))[:1000], str(row.get('reason'))[:1000])] += 1
        if counts[key] <= 5 and number(row.get('line')):
            first.setdefault(key, []).append(row['line'])
    common = counts.most_common(MAX_LISTED)
    groups = [{'file': key[0], 'reason': key[1], 'rows': count, 'lines': first.get(key, [])} for key, count in common]
    return {'rows': counts.total(), 'groups': groups}


def _skipped(job: list[Start], since: float | None) -> list[Json]:
    paths = dict.fromkeys(start.folder / file_names.SKIPPED_STEPS for start in job)
    own_paths = [path for path in paths if not _predates(path, since)]
    found = {}
    for line in itertools.chain.from_iterable(map(records.lines, own_paths)):
        if (step := number(line.get('step'))) and isinstance(line.get('rows'), list):
            suspects = [row for row in line['rows'] if isinstance(row, dict) and row.get('suspect')][:8]
            places = [{'file': str(row.get('file'))[:1000], 'line': number(row.get('line'))} for row in suspects]
            found[step] = {'step': step, 'suspects': places}
    return list(found.values())[:MAX_LISTED]


def make(output_dir: Path) -> Json:
    if not output_dir.is_dir():
        raise SwiftGuardError(f"{output_dir} is not a folder. Give the job's --output_dir.")
    failures = _failures(output_dir)
    launches = jobs.all_launches(output_dir, failures)
    job = jobs.newest(launches)
    if not job:
        raise SwiftGuardError(
            f"{output_dir} holds no log of a training. Give the job's --output_dir, as the last node sees it. "
            'If the job failed before it began to train, `swift-guard why` says why.'
        )
    verdict = _settle(job, failures)
    last = job[-1]
    saves = _saves(job)
    # File times are trusted only where they must be: if an earlier job has used the same folder.
    first_in_the_folder = next(launch for launch in launches if launch.folder == job[0].folder)
    since = None if first_in_the_folder is job[0] else job[0].began
    later_folder = jobs.later_folder_without_a_log(output_dir, launches)
    trained = next((start for start in reversed(job) if start.first_step is not None), last)
    status, logs = _status(last), curves.kept_lines(job)
    parts = _time(job, status, saves)
    ranks, lost_to_lengths = _ranks(trained.folder, since)
    means = {
        name: [value for line in logs.values() if (value := number(line.get(name))) is not None] for name in _MEANS
    }
    found = {
        'folder': str(last.folder),
        'launched': job[0].began,
        'later_folder': str(later_folder) if later_folder else None,
        'status': status,
        'verdict': verdict,
        'step': trained.last_step,
        'last_step': number(trained.facts.get('last_step')),
        'eta_seconds': number(logs[max(logs)].get('eta_seconds')) if logs and status == 'running' else None,
        'wall_seconds': round(sum(parts.values()), 3),
        'time': parts,
        'time_is_complete': all(start.began for start in job),
        **{name: statistics.median(values) if values else None for name, values in means.items()},
        'starts': len(job),
        'restarts': [start.first_step for start in job[1:] if start.first_step is not None],
        'saves': saves,
        **curves.of(logs),
        'ranks': ranks,
        'slow_ranks': _slow_ranks(job),
        'dropped_rows': _dropped(trained.folder, since),
        'skipped_steps': _skipped(job, since),
    }
    repeated_work = _repeated_work(job, parts)
    changes = advice.best(found, job, trained.facts, repeated_work=repeated_work, lost_to_lengths=lost_to_lengths)
    return {**found, 'changes': changes}
