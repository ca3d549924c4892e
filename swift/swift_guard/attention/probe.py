"""Try one attention backend in a child process, where a crash or a hang costs nothing."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypedDict

import swift_guard
from swift_guard import settings
from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.cluster import identity
from swift_guard.cluster.waiting import wait_until
from swift_guard.upstream import Json

IMPORT_SECONDS = 600  # on top of the kernel's time limit: imports from a network file system can be slow
ORPHAN_SECONDS = 86_400  # the child's own limit, should its rank die. Its timer runs on while the job is suspended


class Result(TypedDict):
    node: str
    backend: str
    # skipped: the child could not even reach the kernel, which says nothing about it.
    status: Literal['passed', 'failed', 'unavailable', 'skipped']
    detail: str


class Probe:
    """Starts at once. `backend` is `flash`, `auto`, `fused` or a version such as `flash_2`."""

    def __init__(self, backend: str, geometry: Geometry, device: str) -> None:
        self._backend = backend
        self._timeout = settings.PROBE_TIMEOUT.get()
        self._folder = tempfile.TemporaryDirectory(prefix='swift-guard-probe-')
        self._report, self._log = Path(self._folder.name, 'report'), Path(self._folder.name, 'log')
        self._report.touch()
        request: Json = {'backend': backend, 'geometry': asdict(geometry), 'device': device}
        request.update(timeout=self._timeout + ORPHAN_SECONDS, report=str(self._report))
        # This rank's import path, so that the child tests the same libraries.
        path = os.pathsep.join([*filter(None, sys.path), str(Path(swift_guard.__file__).parents[1])])
        with self._log.open('w') as log:
            self._process = subprocess.Popen(
                [sys.executable, '-m', 'swift_guard.attention.probe_child', json.dumps(request)],
                env={**os.environ, **backends.environment(backend), 'PYTHONPATH': path},
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def result(self) -> Result:
        try:
            wait_until(lambda: self._report.stat().st_size or self._process.poll() is not None, IMPORT_SECONDS)
            wait_until(lambda: self._process.poll() is not None, self._timeout)
            facts: Json = {}
            for line in self._report.read_text().splitlines():
                facts.update(json.loads(line))
            status, detail = self._interpret(facts, self._log.read_text(errors='replace'))
        finally:
            self.cancel()
        backend = facts.get('selected') or self._backend
        return {'node': identity.node_name(), 'backend': backend, 'status': status, 'detail': detail}

    def cancel(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in the driver cannot be killed
            self._process.wait(5)
        self._folder.cleanup()

    def _interpret(self, facts: Json, log: str) -> tuple[Any, str]:
        code = self._process.poll()
        last_line = (log.strip().splitlines() or ['no output'])[-1][:500]
        if 'started' not in facts:
            return 'skipped', f'could not be probed: {last_line}'
        if 'selected' in facts and facts['selected'] is None:
            return 'unavailable', 'is not installed, or Transformer Engine does not support it for this job'
        if 'fault' in facts:
            return ('failed', facts['fault']) if facts['fault'] else ('passed', 'passed')
        if code is None or 'Timeout (' in log:
            return 'failed', f'hung for {self._timeout:g} s'
        if code < 0:
            return 'failed', f'crashed with {signal.Signals(-code).name}'
        return 'failed', f'exited with code {code}: {last_line}'


def on_one_node(results: list[Result]) -> Result:
    """One result for a node, from one for each of its devices in their order: the worst, and where it occurred."""
    severity = ('failed', 'unavailable', 'passed', 'skipped')
    worst = min(results, key=lambda result: severity.index(result['status']))
    where = [str(index) for index, result in enumerate(results) if result['status'] == worst['status']]
    if worst['status'] == 'passed' or len(where) == len(results):
        return worst
    return {**worst, 'detail': f'{worst["detail"]}, on device {", ".join(where)} only'}
