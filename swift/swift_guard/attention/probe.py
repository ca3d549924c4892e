"""Test one attention backend on one device, in a child process, so that a crash or a hang does not harm the rank.

This is the parent's side. `probe_child.py` runs the kernel, and describes the report that it writes for the parent.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Literal, TypedDict

import swift_guard
from swift_guard import settings
from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.cluster import identity
from swift_guard.cluster.waiting import wait_until
from swift_guard.upstream import Json

# How long the child may take to reach the kernel. Imports from a network file system can be slow, so this time does
# not count towards SWIFT_GUARD_PROBE_TIMEOUT.
IMPORT_SECONDS = 600
# A hung child exits by itself this long after the timeout, in case its rank has died and cannot kill it. The margin is
# one day, because the child's timer keeps running while the scheduler has suspended the job.
_ORPHAN_SECONDS = 86_400
_KILL_WAIT_SECONDS = 5
_MAX_LOG_CHARACTERS = 500  # of the child's last line of output, which a result may quote

Status = Literal[
    'passed',
    'failed',  # the kernel raised, crashed, hung or returned wrong numbers
    'unavailable',  # Transformer Engine cannot use the backend for this job
    'skipped',  # the child did not reach the kernel, so nothing is known about it
]
# A node gets the first of these that any of its devices has.
_STATUS_PRECEDENCE: tuple[Status, ...] = ('failed', 'unavailable', 'passed', 'skipped')


class Result(TypedDict):
    """The outcome of one probe. Ranks exchange it as JSON, and it is saved in swift_guard.json."""

    node: str
    backend: str  # what Transformer Engine chose, such as `flash_3` for `flash`. If it chose none, what was requested
    status: Status
    detail: str  # continues a sentence that starts with the backend's name, such as "crashed with SIGSEGV"


class Probe:
    """A test of one backend on one device. The constructor starts the child process, and does not wait for it.

    `backend` is `flash`, `auto`, `fused`, or a version such as `flash_2`. Call `result` or `cancel` to clean up.
    """

    def __init__(self, backend: str, geometry: Geometry, device: str) -> None:
        self._backend = backend
        self._timeout_seconds = settings.PROBE_TIMEOUT.get()
        self._folder = tempfile.TemporaryDirectory(prefix='swift-guard-probe-')
        self._report_file = Path(self._folder.name, 'report')
        self._log_file = Path(self._folder.name, 'log')
        self._report_file.touch()

        request = {
            'backend': backend,
            'geometry': asdict(geometry),
            'device': device,
            'timeout': self._timeout_seconds + _ORPHAN_SECONDS,
            'report': str(self._report_file),
        }
        with self._log_file.open('w') as log:
            self._process = subprocess.Popen(
                [sys.executable, '-m', 'swift_guard.attention.probe_child', json.dumps(request)],
                env={**os.environ, **backends.environment_for(backend), 'PYTHONPATH': _child_import_path()},
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def result(self) -> Result:
        """Wait until the child exits or runs out of time, and return the outcome."""
        try:
            wait_until(self._has_started_or_exited, IMPORT_SECONDS)
            wait_until(self._has_exited, self._timeout_seconds)
            report = self._read_report()
            status, detail = self._interpret(report, self._log_file.read_text(errors='replace'))
        finally:
            self.cancel()
        backend = report.get('selected') or self._backend
        return Result(node=identity.node_name(), backend=backend, status=status, detail=detail)

    def cancel(self) -> None:
        """Kill the child if it still runs, and delete its files."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be killed
            self._process.wait(_KILL_WAIT_SECONDS)
        self._folder.cleanup()

    def _has_exited(self) -> bool:
        return self._process.poll() is not None

    def _has_started_or_exited(self) -> bool:
        return self._report_file.stat().st_size > 0 or self._has_exited()

    def _read_report(self) -> Json:
        """Return the lines that the child has reported, merged into one dictionary."""
        report: Json = {}
        for line in self._report_file.read_text().splitlines():
            report.update(json.loads(line))
        return report

    def _interpret(self, report: Json, log: str) -> tuple[Status, str]:
        """Return the status and the detail, from how far the child's report got and how the child ended."""
        exit_code = self._process.poll()
        if 'started' not in report:
            return 'skipped', f'could not be probed: {_last_line(log)}'
        if 'selected' in report and report['selected'] is None:
            return 'unavailable', 'is not installed, or Transformer Engine does not support it for this job'
        if 'fault' in report:
            if report['fault']:
                return 'failed', report['fault']
            return 'passed', 'passed'

        # The child began the test and never finished it.
        ended_by_its_timer = 'Timeout (' in log  # what faulthandler prints before it ends the process
        if exit_code is None or ended_by_its_timer:
            return 'failed', f'hung for {self._timeout_seconds:g} s'
        if exit_code < 0:
            return 'failed', f'crashed with {signal.Signals(-exit_code).name}'
        return 'failed', f'exited with code {exit_code}: {_last_line(log)}'


def combine_device_results(results: list[Result]) -> Result:
    """Combine the results of a node's devices, given in device order, into the worst one.

    If only some of the devices have the problem, the detail names them.
    """
    worst = min(results, key=lambda result: _STATUS_PRECEDENCE.index(result['status']))
    affected_devices = [str(index) for index, result in enumerate(results) if result['status'] == worst['status']]
    if worst['status'] == 'passed' or len(affected_devices) == len(results):
        return worst
    return {**worst, 'detail': f'{worst["detail"]}, on device {", ".join(affected_devices)} only'}


def _child_import_path() -> str:
    """Return this rank's import path as a PYTHONPATH, so that the child tests the libraries that the rank uses."""
    folders = [folder for folder in sys.path if folder]
    folders.append(str(Path(swift_guard.__file__).parents[1]))
    return os.pathsep.join(folders)


def _last_line(log: str) -> str:
    lines = log.strip().splitlines()
    if not lines:
        return 'no output'
    return lines[-1][:_MAX_LOG_CHARACTERS]
