"""Turn a file's rows into a `datasets` object: either written to the cache once and memory-mapped, or streamed."""

import itertools
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from swift_guard import settings
from swift_guard.common.origins import PLACE
from swift_guard.datasets import cache
from swift_guard.datasets.findings import DatasetProblems
from swift_guard.datasets.reading.schema import Schema
from swift_guard.datasets.reading.source import TABLE, SourceFile
from swift_guard.datasets.reading.text_files import MalformedFile
from swift_guard.upstream import Dataset, Row, Table, datasets, pa

# A batch ends when it reaches either limit, which bounds the reader's memory.
BATCH_ROWS = 1000
BATCH_BYTES = 16 << 20
# A stream should start without reading all of its file, so its encoding is detected from this much at most.
STREAM_DETECTION_BYTES = 64 << 20


def load_through_cache(source: SourceFile, *, reuse: bool, strict: bool, with_places: bool) -> Dataset:
    """Return the file's rows from the cache, and report its problems. Parse the file first if that is necessary.

    With `with_places`, standard rows keep the column that holds their line number.
    """
    stat_before = _size_and_mtime(source.path)
    entry = _cache_entry(source)
    problems = entry.stored_problems() if reuse else None
    if problems is None:
        problems = DatasetProblems(strict=strict)
        with entry.writing(problems):
            _write_entry(source, entry, problems)
            # Otherwise the new content would be stored under the digest of the old content.
            if _size_and_mtime(source.path) != stat_before:
                raise MalformedFile(source.path, None, 'The file changed while it was being read. Start the job again.')

    problems.report(strict)
    dataset = entry.open()
    if source.standardise and not with_places:
        return dataset.remove_columns(PLACE)
    return dataset


def load_as_stream(source: SourceFile, *, strict: bool) -> Dataset:
    """Return the file's rows as an iterable dataset, which parses the file again at each pass."""
    source.detection_bytes = STREAM_DETECTION_BYTES
    stream = _TableStream(source, strict)
    examples = datasets.iterable_dataset.ArrowExamplesIterable(stream, {})
    return datasets.IterableDataset(examples, info=datasets.DatasetInfo(features=stream.features))


def _size_and_mtime(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _cache_entry(source: SourceFile) -> cache.Entry:
    """Return the cache entry for the file's present content under the options that it is read with."""
    columns_to_keep = None if source.columns_to_keep is None else sorted(source.columns_to_keep)
    options = (source.file_format, source.standardise, source.column_mapping, columns_to_keep, settings.ENCODING.get())
    return cache.Entry(cache.ROWS, str(source.path.absolute()), cache.file_digest(source.path), options)


def _new_schema(source: SourceFile) -> Schema:
    return Schema(standard=source.standardise, from_cells=source.file_format == TABLE)


class _Batch(NamedTuple):
    rows: list[Row]
    pickled_rows: list[bytes]


def _batches(rows: Iterator[Row]) -> Iterator[_Batch]:
    """Group the rows into batches. Each row is pickled, which also measures its size."""
    batch = _Batch([], [])
    batch_bytes = 0
    for row in rows:
        pickled_row = pickle.dumps(row)
        batch.rows.append(row)
        batch.pickled_rows.append(pickled_row)
        batch_bytes += len(pickled_row)
        if len(batch.rows) == BATCH_ROWS or batch_bytes > BATCH_BYTES:
            yield batch
            batch = _Batch([], [])
            batch_bytes = 0
    if batch.rows:
        yield batch


def _write_entry(source: SourceFile, entry: cache.Entry, problems: DatasetProblems) -> None:
    """Parse the file and write its rows to the cache entry.

    The columns and their types are known only after the last row. So a first pass parses the rows and keeps them in a
    temporary file, and a second pass converts them to Arrow.
    """
    from tqdm import tqdm

    schema = _new_schema(source)
    batch_count = 0
    with tempfile.TemporaryFile(dir=entry.folder) as spool:
        rows = tqdm(source.rows(problems), desc=f'Reading {source.path.name}', unit=' rows', delay=1)
        for batch in _batches(iter(rows)):
            schema.observe(batch.rows)
            pickle.dump(batch.pickled_rows, spool)
            batch_count += 1
        if batch_count == 0:
            raise problems.no_usable_row_error(str(source.path))

        spool.seek(0)
        features = schema.features()
        entry.write(schema.table(_read_batch(spool), features) for _ in range(batch_count))


def _read_batch(spool: IO[bytes]) -> list[Row]:
    """Read the next batch that the first pass of `_write_entry` has written."""
    return [pickle.loads(pickled_row) for pickled_row in pickle.load(spool)]


class _TableStream:
    """Generates the Arrow tables of a streamed file. The first BATCH_ROWS rows decide the columns and their types."""

    def __init__(self, source: SourceFile, strict: bool) -> None:
        self._source = source
        self._strict = strict
        self._schema = _new_schema(source)

        problems = DatasetProblems(strict=strict)
        first_rows = list(itertools.islice(self._rows(problems), BATCH_ROWS))
        if not first_rows:
            raise problems.no_usable_row_error(str(source.path))
        self._schema.observe(first_rows)
        self.features = self._schema.features()

    def __call__(self) -> Iterator[tuple[object, Table]]:
        """Yield (key, table) for each batch. `datasets` calls this at each pass over the stream."""
        problems = DatasetProblems(strict=self._strict, log_at_once=True)
        for index, batch in enumerate(_batches(self._rows(problems))):
            try:
                self._require_no_new_column(batch.rows)
                yield datasets.builder.Key(0, index), self._schema.table(batch.rows, self.features)
            except (pa.ArrowException, ValueError, KeyError) as error:
                raise MalformedFile(
                    self._source.path,
                    None,
                    f"The file's columns change after the first {BATCH_ROWS} rows ({error}), so it cannot be streamed. "
                    'Remove --streaming true.',
                ) from None
        problems.report(self._strict)

    def _rows(self, problems: DatasetProblems) -> Iterator[Row]:
        """Yield the file's rows without their line numbers, which no later stage of a stream uses."""
        for row in self._source.rows(problems):
            yield {key: value for key, value in row.items() if key != PLACE}

    def _require_no_new_column(self, rows: list[Row]) -> None:
        """Raise a ValueError if a row has a value in a column that the first rows did not have."""
        filled_columns = set()
        for row in rows:
            for key, value in row.items():
                if value is not None:
                    filled_columns.add(key)
        new_columns = filled_columns - set(self.features)
        if new_columns:
            raise ValueError(f'new columns: {", ".join(sorted(new_columns))}')
