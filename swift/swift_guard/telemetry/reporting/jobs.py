"""Decide which of the launches under an --output_dir belong to its newest job."""

import contextlib
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.run import report, resume
from swift_guard.run.phases import START_UP
from swift_guard.telemetry.reporting import starts
from swift_guard.telemetry.reporting.command import Command
from swift_guard.telemetry.reporting.starts import Start
from swift_guard.upstream import Json

# A launch that resumes nothing counts as another try at a failed job for this long. A requeue can take hours.
RETRY_SECONDS = 24 * 3600


def folder_of(failure: Json) -> Path:
    """Return the run's folder that holds this failure report."""
    return Path(failure['path']).parents[1]


def _was_in_start_up(failure: Json) -> bool:
    if failure['cause']:
        return failure['cause'].get('phase') in START_UP
    moments = {group['when'] for group in failure['others']}
    return bool(moments) and moments <= {f'while {phase}' for phase in START_UP}


def _is_of_a_later_launch(failure: Json, last: Start | None) -> bool:
    """Say whether the failure is that of a launch that ended before its last rank had begun a timeline."""
    if last is None:
        return _was_in_start_up(failure)
    if last.began is None or failure['time'] < last.ended:
        return False
    if last.first_step is not None and _was_in_start_up(failure):
        return True
    return last.outcome is not None and failure['time'] > last.ended + report.SAME_FAILURE_SECONDS


def _launches_in(folder: Path, failures: list[Json]) -> list[Start]:
    launches = starts.of_a_folder(folder)
    for failure in failures:
        if folder_of(failure) == folder and _is_of_a_later_launch(failure, launches[-1] if launches else None):
            launches.append(Start(folder, began=failure['time'], ended=failure['time'], outcome='failed'))
    if launches:
        launches[-1].command = Command.of(folder)
    return launches


def all_launches(output_dir: Path, failures: list[Json]) -> list[Start]:
    """Return the launches in the folder and in its version folders, oldest first. `failures` are oldest first too."""
    own = _launches_in(output_dir, failures)
    versioned = []
    for folder in reversed(resume.run_folders(output_dir, versioned=True)):
        versioned += _launches_in(folder, failures)
    launches = [*versioned, *own]
    if all(launch.began for launch in launches):
        # An automatic resume writes to the folder of its checkpoint, which need not have the highest number.
        return sorted(launches, key=lambda launch: launch.began or 0)
    return own or versioned  # upstream's log has no dates


def _resumed_from(launch: Start, earlier: Start) -> bool:
    """Say whether the launch's flags name a checkpoint in the earlier launch's folder, wherever that is by now."""
    named = launch.command.resumed_folder()
    if named is None:
        return False
    if str(named) == launch.command.flags.get('output_dir'):
        return earlier.folder == launch.folder
    return named.name == earlier.folder.resolve().name


def _could_have_saved_its_checkpoint(launch: Start, earlier: Start) -> bool:
    """Judge by the steps, for a launch whose flags are unknown or name a checkpoint elsewhere."""
    if not launch.first_step:
        return False
    if launch.command.resumed_folder():  # perhaps a copy on a faster disk
        return earlier.outcome != 'finished' and launch.first_step in earlier.saves
    # Upstream does not log every step, so a launch may have got further than its log says.
    return earlier.began is None or earlier.folder == launch.folder or earlier.last_step >= launch.first_step


def _is_another_try(launch: Start, previous: Start) -> bool:
    """Say whether a launch that resumed nothing repeats the launch before it."""
    if launch.first_step or previous.outcome == 'finished' or previous.folder != launch.folder:
        return False
    planned_steps = [each.facts['last_step'] for each in (launch, previous) if 'last_step' in each.facts]
    if len(planned_steps) == 2 and planned_steps[0] != planned_steps[1]:
        return False
    if launch.began is None or previous.began is None:
        return True
    return launch.began - previous.ended < RETRY_SECONDS


def _predecessor(launch: Start, earlier: list[Start]) -> int | None:
    """Return the index of the launch that this one continues or repeats."""
    trained = [index for index, each in enumerate(earlier) if each.first_step is not None]
    if launch.first_step != 0:
        for is_its_source in (_resumed_from, _could_have_saved_its_checkpoint):
            for index in reversed(trained):
                if is_its_source(launch, earlier[index]):
                    return index
    if earlier and _is_another_try(launch, earlier[-1]):
        return len(earlier) - 1
    return None


def newest(launches: list[Start]) -> list[Start]:
    """Return the last launch and those that led to it, oldest first."""
    job = launches[-1:]
    earlier = launches[:-1]
    while job and (index := _predecessor(job[0], earlier)) is not None:
        source = earlier[index]
        # Launches between the two belong to the job if they tried to resume it and died in start-up.
        tries = []
        for each in earlier[index + 1 :]:
            same_run = each.folder in (source.folder, job[0].folder) or _resumed_from(each, source)
            if each.first_step is None and same_run:
                tries.append(each)
        job = [source, *tries, *job]
        earlier = earlier[:index]
    return job


def later_folder_without_a_log(output_dir: Path, launches: list[Start]) -> Path | None:
    """Return the highest version folder, if no launch there got as far as to leave a record."""
    folders = resume.run_folders(output_dir, versioned=True)
    if folders and all(launch.folder != folders[0] for launch in launches):
        return folders[0]
    return None


def last_launch(output_dir: Path) -> float | None:
    """Return the time of the newest launch that a timeline records."""
    with contextlib.suppress(SwiftGuardError, OSError):
        return max((launch.began for launch in all_launches(output_dir, []) if launch.began), default=None)
    return None
