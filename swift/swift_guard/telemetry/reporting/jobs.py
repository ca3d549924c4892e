"""Decide which of the launches under an --output_dir belong to its newest job."""

from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.run import report, resume
from swift_guard.run.phases import START_UP
from swift_guard.telemetry.reporting.command import Command
from swift_guard.telemetry.reporting.launches import Launch, read_folder
from swift_guard.upstream import Json

# A launch that resumes nothing counts as a retry of a failed job for this long. A requeue can take hours.
RETRY_SECONDS = 24 * 3600


def folder_of(failure: Json) -> Path:
    """Return the run's folder that holds this failure report."""
    return Path(failure['path']).parents[1]


def _happened_in_start_up(failure: Json) -> bool:
    """Return whether the failed rank was still starting or, if no rank is blamed, whether all ranks were."""
    if failure['cause']:
        return failure['cause'].get('phase') in START_UP
    phases = {group['when'] for group in failure['others']}
    start_up_phases = {f'while {phase}' for phase in START_UP}
    return bool(phases) and phases <= start_up_phases


def _belongs_to_later_launch(failure: Json, last: Launch | None) -> bool:
    """Return whether the failure belongs to a launch after `last`, which died before it could write to the timeline."""
    if last is None:
        return _happened_in_start_up(failure)
    if last.began is None or failure['time'] < last.ended:
        return False
    if last.began_training and _happened_in_start_up(failure):
        return True
    return last.outcome is not None and failure['time'] > last.ended + report.SAME_FAILURE_SECONDS


def _launches_in(folder: Path, failures: list[Json]) -> list[Launch]:
    """Return one folder's launches, including those that left nothing but a failure report."""
    launches = read_folder(folder)
    for failure in failures:
        last = launches[-1] if launches else None
        if folder_of(failure) == folder and _belongs_to_later_launch(failure, last):
            launches.append(Launch(folder, began=failure['time'], ended=failure['time'], outcome='failed'))
    if launches:
        # Each launch overwrites the files with the flags and settings.
        launches[-1].command = Command.of(folder)
    return launches


def all_launches(output_dir: Path, failures: list[Json]) -> list[Launch]:
    """Return the launches in the folder and in its version folders, oldest first. `failures` are oldest first too."""
    unversioned = _launches_in(output_dir, failures)
    versioned = []
    for folder in reversed(resume.run_folders(output_dir, versioned=True)):
        versioned += _launches_in(folder, failures)
    launches = [*versioned, *unversioned]
    if all(launch.began for launch in launches):
        # An automatic resume writes to the folder of its checkpoint, which need not have the highest number.
        return sorted(launches, key=lambda launch: launch.began or 0)
    # Upstream's log has no dates, so the two lists cannot be merged.
    return unversioned or versioned


def _resumed_from(launch: Launch, earlier: Launch) -> bool:
    """Return whether the launch's flags name a checkpoint in the earlier launch's folder, even if that has moved."""
    resumed_folder = launch.command.resumed_folder()
    if resumed_folder is None:
        return False
    if str(resumed_folder) == launch.command.flags.get('output_dir'):
        return earlier.folder == launch.folder
    return resumed_folder.name == earlier.folder.resolve().name


def _could_have_resumed_from(launch: Launch, earlier: Launch) -> bool:
    """Return whether the step numbers suggest that `launch` resumed from `earlier`, where its flags do not show it."""
    if not launch.first_step:
        return False
    if launch.command.resumed_folder():  # perhaps a copy on a faster disk
        return earlier.outcome != 'finished' and launch.first_step in earlier.saves
    # Upstream does not log every step, so a launch may have got further than its log says.
    return earlier.began is None or earlier.folder == launch.folder or earlier.last_step >= launch.first_step


def _is_retry(launch: Launch, previous: Launch) -> bool:
    """Return whether a launch that resumed nothing repeats the launch before it."""
    if launch.first_step or previous.outcome == 'finished' or previous.folder != launch.folder:
        return False
    both_know_their_length = 'last_step' in launch.facts and 'last_step' in previous.facts
    if both_know_their_length and launch.facts['last_step'] != previous.facts['last_step']:
        return False
    if launch.began is None or previous.began is None:
        return True
    return launch.began - previous.ended < RETRY_SECONDS


def _find_predecessor(launch: Launch, earlier: list[Launch]) -> int | None:
    """Return the index of the earlier launch that this one resumes or repeats, or None."""
    if launch.first_step != 0:
        trained = [index for index, candidate in enumerate(earlier) if candidate.began_training]
        # The flags are better evidence than the steps, so they are tried first.
        for is_source in (_resumed_from, _could_have_resumed_from):
            for index in reversed(trained):
                if is_source(launch, earlier[index]):
                    return index
    if earlier and _is_retry(launch, earlier[-1]):
        return len(earlier) - 1
    return None


def newest_job(launches: list[Launch]) -> list[Launch]:
    """Return the last launch and the launches that led to it, oldest first."""
    if not launches:
        return []
    job = launches[-1:]
    earlier = launches[:-1]
    while True:
        index = _find_predecessor(job[0], earlier)
        if index is None:
            return job
        predecessor = earlier[index]
        # The launches between the two belong to the job if they tried to resume it and died in start-up.
        failed_attempts = []
        for between in earlier[index + 1 :]:
            same_run = between.folder in (predecessor.folder, job[0].folder) or _resumed_from(between, predecessor)
            if same_run and not between.began_training:
                failed_attempts.append(between)
        job = [predecessor, *failed_attempts, *job]
        earlier = earlier[:index]


def later_folder_without_log(output_dir: Path, launches: list[Launch]) -> Path | None:
    """Return the highest version folder, if no launch there got far enough to leave a record."""
    folders = resume.run_folders(output_dir, versioned=True)
    if folders and all(launch.folder != folders[0] for launch in launches):
        return folders[0]
    return None


def last_launch_time(output_dir: Path) -> float | None:
    """Return the time of the newest launch that a timeline records, or None if no timeline can be read."""
    try:
        launches = all_launches(output_dir, [])
    except (SwiftGuardError, OSError):
        return None
    return max((launch.began for launch in launches if launch.began), default=None)
