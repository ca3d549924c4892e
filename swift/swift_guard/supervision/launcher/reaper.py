"""The clean-up process, or reaper, which ends what the job leaves running and prints the diagnosis last.

A launcher that gets SIGKILL cannot clean up after itself. So the launcher forks the reaper before it starts the job.
The reaper waits on a pipe. It reads the job's outcome there, or end-of-file if the launcher has been killed.
"""

import contextlib
import gc
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from swift_guard.cluster import leftovers, mailbox
from swift_guard.cluster.children import Helper, detach, write_log
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import QUIET_VARIABLE
from swift_guard.run import timeline
from swift_guard.supervision.launcher import console

# The time between SIGTERM and SIGKILL at the end of the job. The watchdogs use it to finish their report.
FINAL_GRACE_SECONDS = 20
# The time between SIGTERM and SIGKILL for the processes of a failed attempt.
RESTART_GRACE_SECONDS = 5
# Most processes end by themselves shortly after their rank. They get this long, so that no warning names them.
_SELF_EXIT_SECONDS = 0.5

# What the reaper can read from the pipe.
_JOB_SUCCEEDED = b'0'
_JOB_FAILED = b'1'
_LAUNCHER_KILLED = b''


# The following functions run in the launcher.


def run_with_reaper(job: Callable[[], int], rank_script: str, *, quiet: bool = False) -> int:
    """Run the job, and return its exit code. A clean-up process ends the ranks even if this process is killed.

    `rank_script` is the file that each rank executes. This also creates the folder of cluster/mailbox.py.
    """
    mailbox_folder = tempfile.mkdtemp(prefix='swift-guard-')
    os.environ[mailbox.VARIABLE] = mailbox_folder
    try:
        with contextlib.ExitStack() as stack:
            # The filter starts before the reaper, so that the reaper's messages reach the log file too.
            if quiet:
                stack.enter_context(console.quiet())
            return _run_job(job, mailbox_folder, rank_script)
    finally:
        del os.environ[mailbox.VARIABLE]
        gc.freeze()  # otherwise the final garbage collection visits all of torch's objects, and delays the exit


def _run_job(job: Callable[[], int], mailbox_folder: str, rank_script: str) -> int:
    """Fork the clean-up process, run the job, and return the job's exit code once that process has cleaned up."""
    outcome_reader, outcome_writer = os.pipe()
    outcome = _JOB_FAILED
    reaper = Helper(lambda: _run_reaper(mailbox_folder, rank_script, outcome_reader), 'clean-up process')
    try:
        exit_code = job()
        if exit_code == 0:
            outcome = _JOB_SUCCEEDED
        return exit_code
    finally:
        # The reading end is still open in this process, so the write cannot fail even if the reaper has died.
        os.write(outcome_writer, outcome)
        reaper.wait(2 * FINAL_GRACE_SECONDS)
        os.close(outcome_reader)
        os.close(outcome_writer)


@contextlib.contextmanager
def ending_previous_attempt() -> Iterator[None]:
    """End the processes of a failed attempt, which may hold device memory. The block starts the next attempt."""
    # List the processes before the block. Afterwards, the new ranks could not be told from the old processes.
    earlier_processes = _find_job_processes(os.environ[mailbox.VARIABLE])
    yield

    to_end = []
    for process in earlier_processes:
        if not leftovers.is_helper(process) and not leftovers.may_outlive_job(process, job_succeeded=False):
            to_end.append(process)
    leftovers.warn_before_ending(to_end)
    # `is_running` also checks that the process id has not been reused, perhaps by a new rank.
    _send_signal([process for process in to_end if process.is_running()], signal.SIGTERM)
    _, still_running = psutil.wait_procs(to_end, timeout=RESTART_GRACE_SECONDS)
    _send_signal(still_running, signal.SIGKILL)


# The following functions run in the reaper.


def _run_reaper(mailbox_folder: str, rank_script: str, outcome_reader: int) -> None:
    """Wait until the job is over or the launcher is dead, and then clean up."""
    # This also closes the reaper's copy of the pipe's writing end. With that open, end-of-file would never come.
    detach(keep=[outcome_reader])
    outcome = os.read(outcome_reader, 1)
    job_succeeded = outcome == _JOB_SUCCEEDED

    if outcome == _LAUNCHER_KILLED:
        _kill_orphaned_ranks(mailbox_folder, rank_script)
    _end_leftovers(mailbox_folder, job_succeeded)
    # The job's processes have ended by now, so nothing is printed after the diagnosis.
    if not job_succeeded:
        _print_diagnosis()

    timeline_path = mailbox.read(mailbox.TIMELINE)
    if timeline_path:
        timeline.append(Path(timeline_path), 'exit', well=job_succeeded)
    shutil.rmtree(mailbox_folder, ignore_errors=True)


def _kill_orphaned_ranks(mailbox_folder: str, rank_script: str) -> None:
    # Leave the note before killing the ranks. Their watchdogs read it to learn the reason for the SIGKILL.
    mailbox.leave(mailbox.LAUNCHER_KILLED)
    ranks = [process for process in _find_job_processes(mailbox_folder) if _is_rank(process, rank_script)]
    if ranks:
        write_log('ERROR', f'The launcher was killed. Ending {leftovers.describe(ranks)}.')
    _send_signal(ranks, signal.SIGKILL)


def _end_leftovers(mailbox_folder: str, job_succeeded: bool) -> None:
    """End the job's remaining processes, except those that SWIFT_GUARD_LEFTOVERS keeps. Log all of them."""

    def find_processes_to_end() -> list[psutil.Process]:
        return [
            process
            for process in _find_job_processes(mailbox_folder)
            if leftovers.is_helper(process) or not leftovers.may_outlive_job(process, job_succeeded=job_succeeded)
        ]

    wait_until(lambda: not _find_job_processes(mailbox_folder), _SELF_EXIT_SECONDS, pause=0.1)

    to_end = find_processes_to_end()
    leftovers.warn_before_ending(to_end)
    _send_signal(to_end, signal.SIGTERM)  # a watchdog that is still reporting ignores this
    wait_until(lambda: not find_processes_to_end(), FINAL_GRACE_SECONDS, pause=0.2)
    _send_signal(find_processes_to_end(), signal.SIGKILL)

    # A process that has just been killed can still be listed, but it is not being left running.
    left_running = [process for process in _find_job_processes(mailbox_folder) if process not in to_end]
    description = leftovers.describe(left_running)
    if description:
        write_log('INFO', f'The job has ended, but some of its processes have not. Left running: {description}.')


def _print_diagnosis() -> None:
    """Repeat the watchdogs' diagnosis of a job that did not succeed."""
    diagnosis = mailbox.read(mailbox.DIAGNOSIS)
    if diagnosis:
        write_log('ERROR', diagnosis, on_new_line=True)
    elif QUIET_VARIABLE in os.environ and mailbox.read(mailbox.STOPPED) is None:
        # The quiet console has hidden any traceback, so the terminal would show no sign of the failure.
        write_log(
            'ERROR', 'The job has failed, and there is no diagnosis. See the end of the full log.', on_new_line=True
        )


def _is_rank(process: psutil.Process, rank_script: str) -> bool:
    """Return whether the process is a rank or was forked by one. swift-guard's helper processes do not count."""
    try:
        return rank_script in process.cmdline() and not leftovers.is_helper(process)
    except psutil.Error:
        return False


# The following functions run in both processes.


def _find_job_processes(mailbox_folder: str) -> list[psutil.Process]:
    """Return all other processes of this job on this node.

    They are recognized by the mailbox variable in their environment. Sessions and parents would not work: torchrun
    gives each rank its own session, and an orphan gets a new parent.
    """
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(mailbox.VARIABLE) == mailbox_folder:
                processes.append(process)
    return processes


def _send_signal(processes: list[psutil.Process], signal_number: int) -> None:
    """Signal each process. If a process leads a session, signal its entire process group."""
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == process.pid:
                os.killpg(process.pid, signal_number)  # this also reaches children that have replaced their environment
            else:
                process.send_signal(signal_number)
