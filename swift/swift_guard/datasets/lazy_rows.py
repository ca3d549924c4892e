"""List the rows that fail only when they are fetched, such as those with a missing image.

Upstream's lazy dataset puts another row in the place of one that fails, and does not say which row that was. After ten
consecutive failures it blames `max_length`. We leave the replacement as it is, so the job trains on the same samples.

`RecordingEncoder` sees each failure, `fetch` turns the failures of one fetch into findings, and `_PendingFindings`
holds those until this process may write to the list of dropped rows.
"""

import atexit
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from swift_guard.common.origins import PLACE
from swift_guard.common.random_state import preserve_random_state
from swift_guard.datasets import findings, media
from swift_guard.datasets.findings import Finding
from swift_guard.datasets.tokens import encoder
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger, warn_once
from swift_guard.run import file_names
from swift_guard.upstream import Dataset, Row, Template, datasets, torch

CHECK_SECONDS = 5  # the most time that a launch spends on looking for missing media files
_MAX_LOGGED_ROWS = 10  # per process; upstream's `traceback_limit` has the same default


class NoRowEncodes(SwiftGuardError, ValueError):
    """Every row that was tried has failed. Upstream raises a ValueError here, which a user's code may catch."""


class _PendingFindings:
    """The rows that failed to encode in this process, and are not yet written to the dropped-rows file at `path`."""

    def __init__(self, path: Path) -> None:
        self._file = findings.DroppedRowsFile(path)
        self._seen: set[findings.RowKey] = set()
        self._unwritten: list[Finding] = []

    def add(self, finding: Finding) -> bool:
        """Keep a finding for the next `flush`. Return False if this row has failed in this process before."""
        if finding.key in self._seen:
            return False
        self._seen.add(finding.key)
        self._unwritten.append(finding)
        return True

    def flush(self) -> list[Finding]:
        """Write the pending findings, and return those that no other process had listed."""
        unwritten = self._unwritten
        self._unwritten = []
        if not unwritten:
            return []
        return self._file.extend(unwritten)


_pending_by_path: dict[Path, _PendingFindings] = {}


def flush() -> None:
    """Append this process's failed rows to the dropped-rows file. Never call this within a training step."""
    for pending in _pending_by_path.values():
        pending.flush()


@cache
def _register_flush_at_exit() -> None:
    """Register `flush` to run at exit. Only the first call has an effect."""
    atexit.register(flush)


class RecordingEncoder:
    """Replaces a lazy dataset's `encode_func`, and records the rows that fail during the current fetch."""

    def __init__(self, encode: Callable[..., object], output_dir: str | None) -> None:
        self._encode = encode
        self.path = Path(output_dir, file_names.DROPPED_ROWS).absolute() if output_dir else None
        self.failures: list[tuple[Row, Exception]] = []
        self._reported_rows = 0

    def __getattr__(self, name: str) -> Any:
        """Forward `__self__`. Upstream's `encode_func` is a bound method, so a user's code finds the template there."""
        if name != '__self__':
            raise AttributeError(name)
        return getattr(self._encode, name)

    def __call__(self, row: Row, **options: object) -> object:
        try:
            return self._encode({name: value for name, value in row.items() if name != PLACE}, **options)
        except Exception as error:
            self.failures.append((row, error))
            raise

    def take_findings(self, index: int) -> list[Finding]:
        """Describe the rows that failed while row `index` was fetched, and forget them."""
        failures = self.failures
        self.failures = []
        failed_rows = []
        for attempt, (row, error) in enumerate(failures):
            # Every attempt after the first is a replacement, whose index only upstream knows. Unless such a row carries
            # its line number, it is listed later, when it is fetched by its own index.
            if attempt == 0 or row.get(PLACE):
                failed_rows.append(media.finding_for(error, row, index))
        return failed_rows

    def record(self, failed_rows: list[Finding]) -> None:
        """Log the rows, and add them to the list of dropped rows."""
        job_problems = findings.current_job_problems()
        if job_problems is not None:  # the datasets are being prepared, and the list is written afterwards
            job_problems.add_unlisted(failed_rows)
            return
        if not self.path:
            return

        if self.path not in _pending_by_path:
            _pending_by_path[self.path] = _PendingFindings(self.path)
            _register_flush_at_exit()
        pending = _pending_by_path[self.path]
        new_rows = []
        for finding in failed_rows:
            if pending.add(finding):
                new_rows.append(finding)

        # A data loader worker writes at once. The training thread must not open a file within a step, so it leaves
        # the write to the end of training.
        if torch.utils.data.get_worker_info() is not None:
            new_rows = pending.flush()

        rows_left_to_log = max(0, _MAX_LOGGED_ROWS - self._reported_rows)
        for finding in new_rows[:rows_left_to_log]:
            logger.warning(
                f'{finding} ms-swift trains on another row in its place. Such rows are listed in {self.path}.'
            )
            if finding.reason == findings.NO_VIDEO_DECODER:
                warn_once(f'This job does not train on any row with a video file. {findings.remedies([finding])}')
        self._reported_rows += len(new_rows)


def fetch(get_item: Callable[[], object], dataset: Dataset, index: int) -> object:
    """Run upstream's fetch of one row, and record the rows that fail in it."""
    recorder = dataset.encode_func
    recorder.failures.clear()
    try:
        sample = get_item()
    except Exception as error:
        if not recorder.failures:  # the error has nothing to do with encoding
            raise
        attempts = len(recorder.failures)
        failed_rows = recorder.take_findings(index)
        if dataset.strict:
            raise findings.strict_mode_error(failed_rows[0]) from error
        if not isinstance(error, ValueError):  # upstream raises a ValueError when it has run out of attempts
            raise
        recorder.record(failed_rows)
        raise NoRowEncodes(
            f'{attempts} rows were tried one after another, and none could be encoded:\n'
            f'{findings.list_first_rows(failed_rows)}\n{findings.remedies(failed_rows)}'
        ) from None

    if recorder.failures:
        recorder.record(recorder.take_findings(index))
    return sample


def list_missing_media(dataset: Dataset, template: Template) -> None:
    """List rows with missing media before the first step, because a short job may never fetch them."""
    rows = dataset.dataset
    if not isinstance(rows, datasets.Dataset) or rows.format['type'] is not None:
        return  # a custom loader's rows may be costly or random to read
    with preserve_random_state():
        failed_rows = _find_rows_with_missing_media(rows, template)
    if not failed_rows:
        return

    logger.warning(
        f'{len(failed_rows)} rows cannot be encoded, and ms-swift trains on other rows in their place:\n'
        f'{findings.list_first_rows(failed_rows)}\n{findings.remedies(failed_rows)}'
    )
    job_problems = findings.current_job_problems()
    path = dataset.encode_func.path
    if job_problems is not None:
        job_problems.add_unlisted(failed_rows)
    elif path:
        findings.DroppedRowsFile(path).extend(failed_rows)
        logger.warning(f'These rows are listed in {path}.')


def _find_rows_with_missing_media(rows: Dataset, template: Template) -> list[Finding]:
    """Return the rows that fail because of a missing media file, as many as can be found in CHECK_SECONDS."""
    failed_rows: list[Finding] = []
    deadline = time.monotonic() + CHECK_SECONDS
    for index in range(len(rows)):
        if time.monotonic() > deadline:
            logger.info(
                f'Checked the media files of the first {index:,} of {len(rows):,} rows. '
                'Other rows that fail are listed when they are fetched. To check every row, run `swift-guard data`.'
            )
            break
        row = rows[index]
        if media.has_url(row) or not media.missing_paths(row):
            continue
        # A template may resolve paths in its own way, so only encoding the row shows that it really fails.
        try:
            template.encode(encoder.for_template(row), return_length=True)
        except Exception as error:
            failed_rows.append(media.finding_for(error, row, index))
    return failed_rows
