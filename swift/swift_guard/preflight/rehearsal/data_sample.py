"""Take the first rows of a job's data that the job's own template accepts."""

import base64
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard.errors import SwiftGuardError
from swift_guard.preflight import processes
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import pitfalls
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Arguments, Row, datasets, swift

ROWS = 64  # the rows that are read, from all training datasets together
MAX_TOKENS = 96  # the length to which a row is truncated
MAX_TOKENS_WITH_MEDIA = 256


@dataclass
class DataSample:
    """A few rows of the job's data. All fields are JSON values, so that `verify` can send them to the other nodes."""

    lines: list[str]  # each row as a line of JSON
    max_tokens: int  # the length to which the small job truncates a row
    warnings: list[str]
    failing_lines: list[str] = field(default_factory=list)  # the rows that the template cannot encode

    def with_failing_rows(self) -> 'DataSample':
        """Return a sample in which every third row fails to encode, so that even a few steps meet such rows."""
        failing = itertools.cycle(self.failing_lines)
        lines = []
        for line in self.lines:
            lines += [line, line, next(failing)]
        return replace(self, lines=lines)

    def write(self, path: Path, min_rows: int, period: int | None = None) -> str:
        """Write a JSON Lines file with at least `min_rows` rows, and return its path. Rows are repeated as needed.

        With a `period`, the file repeats itself after that many rows.
        """
        one_period = _repeated(self.lines, period or len(self.lines))
        lines = _repeated(one_period, max(min_rows, len(one_period)))
        path.write_text(''.join(f'{line}\n' for line in lines), encoding='utf-8')
        return str(path)


def _repeated(lines: list[str], count: int) -> list[str]:
    """Return exactly `count` lines, starting again from the first line when they run out."""
    return list(itertools.islice(itertools.cycle(lines), count))


def take(job: Job, sandbox: Sandbox, *, may_quote_rows: bool) -> DataSample:
    """Return a sample of the job's training data.

    Upstream's reason for refusing a row can quote that row, so messages include it only if `may_quote_rows` is set.
    """
    missing = pitfalls.missing_datasets(job.without('val_dataset', 'cached_val_dataset'))
    if missing:
        raise SwiftGuardError(
            f'The dataset {missing[0]} is not on this machine. This check needs only its first rows, '
            'so copy the dataset or its first rows to that path.'
        )
    return processes.call_in_fork(partial(_read_sample, job, sandbox, may_quote_rows), sandbox.log)


def _read_sample(job: Job, sandbox: Sandbox, may_quote_rows: bool) -> DataSample:
    """Read the first rows, and keep those that the template can encode."""
    template = sandbox.template(job)
    usable_rows = []
    failing_lines = []
    errors = []
    for raw_row in _first_rows(job, sandbox.model_args):
        row = _as_json_value(raw_row)
        try:
            template.encode(json.loads(json.dumps(row)))  # a copy, as the ranks will read it from the file
            usable_rows.append(row)
        except Exception as error:
            failing_lines.append(json.dumps(row))
            errors.append(Failure.from_error(error).message)

    if not errors:
        explanation = 'The data is empty.'  # this is only shown if there is no usable row either
    elif may_quote_rows:
        explanation = f'The first error was: {errors[0]}'
    else:
        explanation = 'Run `swift-guard data` to see why.'

    if not usable_rows:
        raise SwiftGuardError(f'None of the first rows of the data can be used for training. {explanation}')
    warnings = []
    if errors:
        row_count = len(errors) + len(usable_rows)
        warnings.append(
            f'{len(errors)} of the first {row_count} rows would be dropped, because the template cannot encode them. '
            f'{explanation}'
        )

    max_tokens = MAX_TOKENS
    if any(has_media(row) for row in usable_rows):
        max_tokens = MAX_TOKENS_WITH_MEDIA
    return DataSample([json.dumps(row) for row in usable_rows], max_tokens, warnings, failing_lines)


def has_media(row: Row) -> bool:
    """Return whether a row has images, videos or audio."""
    return bool(row.get('images') or row.get('videos') or row.get('audios'))


def _first_rows(job: Job, args: Arguments) -> Iterator[Row]:
    """Yield an equal share of `ROWS` from the start of each training dataset. Streaming avoids reading the rest."""
    load_options = {**args.get_dataset_kwargs(), 'streaming': True, 'interleave_prob': None}
    load_dataset = swift.dataset.load_dataset
    rows_per_dataset = math.ceil(ROWS / (len(job['dataset']) + len(job['cached_dataset'])))

    for flag in ('dataset', 'cached_dataset'):
        for dataset in job[flag]:
            name = pitfalls.without_row_count(dataset)
            try:
                if flag == 'dataset':
                    rows, _ = load_dataset(name, **load_options)
                else:
                    rows = datasets.load_from_disk(name)
                yield from itertools.islice(rows, rows_per_dataset)
            except Exception as error:
                if pitfalls.is_local(name, flag):
                    raise
                reason = Failure.from_error(error).message
                raise NotChecked(
                    f'This check needs the first rows of {name}, which cannot be downloaded. {reason}'
                ) from None


def _as_json_value(value: Any) -> Any:
    """Make a row fit for a JSON file. Media that a dataset holds as bytes become base64, which ms-swift can read."""
    if isinstance(value, list):
        return [_as_json_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {'bytes', 'path'}:
        return {key: _as_json_value(item) for key, item in value.items() if item is not None}
    if value['bytes'] is None:
        return value['path']
    return base64.b64encode(value['bytes']).decode()
