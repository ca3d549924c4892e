"""List the rows that fail only when they are fetched, such as those with a missing image.

Upstream's lazy dataset puts another row in the place of one that fails, and does not say which row that was. After ten
failures in a row it blames `max_length`. The replacement is left as it is here, so the job trains on the same samples.
"""

import atexit
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from swift_guard.common.origins import PLACE
from swift_guard.datasets import findings, media
from swift_guard.datasets.findings import Finding
from swift_guard.datasets.tokens import encoder
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.upstream import Dataset, Row, Template, datasets, torch

CHECK_SECONDS = 5  # the most that a launch spends on looking for missing media files
_LOGGED_ROWS = 10  # per process, as many as upstream logs tracebacks for
_REPLACED = 'ms-swift trains on another row in its place'


class NoRowEncodes(SwiftGuardError, ValueError):
    """Every row that was tried has failed. Upstream raises a ValueError here, which a user's code may catch."""


class _Backlog:
    """The failed rows that this process has met, and has yet to add to one list of dropped rows."""

    def __init__(self, path: Path) -> None:
        self._file = findings.GrowingList(path)
        self._met: set[findings.Key] = set()
        self._waiting: list[Finding] = []

    def add(self, finding: Finding) -> bool:
        """Keep a finding for the next `flush`. Return False if this process has met the row before."""
        if finding.key in self._met:
            return False
        self._met.add(finding.key)
        self._waiting.append(finding)
        return True

    def flush(self) -> list[Finding]:
        """Write the waiting findings, and return those that were not listed yet."""
        waiting = self._waiting
        self._waiting = []
        return self._file.extend(waiting) if waiting else []


_backlogs: dict[Path, _Backlog] = {}


def flush() -> None:
    """Write the rows that failed in this process. Never call this within a training step."""
    for backlog in _backlogs.values():
        backlog.flush()


@cache
def _flush_at_exit() -> None:
    atexit.register(flush)


class WatchedEncode:
    """Takes the place of a lazy dataset's `encode_func`, and keeps the failures of the current fetch."""

    def __init__(self, encode: Callable[..., object], output_dir: str | None) -> None:
        self._encode = encode
        self.path = Path(output_dir, findings.FILE_NAME).absolute() if output_dir else None
        self.failures: list[tuple[Row, Exception]] = []
        self._logged = 0

    def __getattr__(self, name: str) -> Any:
        """Give a user's code the template, which upstream's bound method has as `__self__`."""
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
        found = []
        for attempt, (row, error) in enumerate(failures):
            # Only upstream knows the position of a replacement. The row is listed when its own turn comes.
            if attempt == 0 or row.get(PLACE):
                found.append(media.finding_for(error, row, index))
        return found

    def record(self, found: list[Finding]) -> None:
        """Log the findings and add them to the list. The training thread leaves the write to the end of the job."""
        job = findings.of_the_job()
        if job:  # the datasets are being prepared, and the list is written afterwards
            job.add_unlisted(found)
            return
        if not self.path:
            return
        if self.path not in _backlogs:
            _backlogs[self.path] = _Backlog(self.path)
            _flush_at_exit()
        backlog = _backlogs[self.path]
        news = [finding for finding in found if backlog.add(finding)]
        if torch.utils.data.get_worker_info() is not None:
            news = backlog.flush()
        for finding in news[: max(0, _LOGGED_ROWS - self._logged)]:
            logger.warning(f'{finding} {_REPLACED}. Such rows are listed in {self.path}.')
        self._logged += len(news)


def fetch(get_item: Callable[[], object], dataset: Dataset, index: int) -> object:
    """Run upstream's fetch of one row, and record the rows that fail in it."""
    watched = dataset.encode_func
    watched.failures.clear()
    try:
        sample = get_item()
    except Exception as error:
        if not watched.failures:
            raise
        attempts = len(watched.failures)
        found = watched.take_findings(index)
        if dataset.strict:
            raise findings.refusal(found[0]) from error
        if not isinstance(error, ValueError):
            raise
        watched.record(found)
        raise NoRowEncodes(
            f'{attempts} rows were tried one after another, and none could be encoded:\n{findings.itemised(found)}\n'
            f'{findings.remedies(found)}'
        ) from None
    if watched.failures:
        watched.record(watched.take_findings(index))
    return sample


def _rows_with_missing_media(rows: Dataset, template: Template) -> list[Finding]:
    """Find such rows for CHECK_SECONDS. Only the template can tell that a row fails, as it may have its own paths."""
    found: list[Finding] = []
    deadline = time.monotonic() + CHECK_SECONDS
    for index in range(len(rows)):
        if time.monotonic() > deadline:
            logger.info(
                f'The media files of the first {index:,} of {len(rows):,} rows were looked for. '
                'Other rows that fail are listed when they are fetched. `swift-guard data` checks every row.'
            )
            break
        row = rows[index]
        if media.has_url(row) or not media.missing_paths(row):
            continue
        try:
            template.encode(encoder.cleaned(row), return_length=True)
        except Exception as error:
            found.append(media.finding_for(error, row, index))
    return found


def list_missing_media(dataset: Dataset, template: Template) -> None:
    """List rows with missing media before the first step, because a short job may never fetch them."""
    rows = dataset.dataset
    if not isinstance(rows, datasets.Dataset) or rows.format['type'] is not None:
        return  # a custom loader's rows may be costly or random to read
    with encoder.random_state_kept():
        found = _rows_with_missing_media(rows, template)
    if not found:
        return
    logger.warning(
        f'{len(found)} rows cannot be encoded, and ms-swift trains on other rows in their place:\n'
        f'{findings.itemised(found)}\n{findings.remedies(found)}'
    )
    job = findings.of_the_job()
    path = dataset.encode_func.path
    if job:
        job.add_unlisted(found)
    elif path:
        findings.GrowingList(path).extend(found)
        logger.warning(f'These rows are listed in {path}.')
