"""A source as a `datasets` object: written once into the cache and mapped from there, or streamed."""

import itertools
import pickle
import tempfile
from collections.abc import Iterator

from swift_guard.common.origins import PLACE
from swift_guard.datasets import cache
from swift_guard.datasets.findings import Findings
from swift_guard.datasets.reading.schema import Rows, Schema
from swift_guard.datasets.reading.source import TABLE, Source
from swift_guard.datasets.reading.text import Malformed
from swift_guard.settings import ENCODING
from swift_guard.upstream import Dataset, Row, Table, datasets, pa

BATCH_ROWS, BATCH_BYTES = 1000, 16 << 20
STREAM_SNIFF_BYTES = 64 << 20


def _batches(rows: Iterator[Row]) -> Iterator[tuple[Rows, list[bytes]]]:
    """With each row pickled, which also measures it."""
    batch, pickled, size = [], [], 0
    for row in rows:
        batch.append(row)
        pickled.append(pickle.dumps(row))
        size += len(pickled[-1])
        if len(batch) == BATCH_ROWS or size > BATCH_BYTES:
            yield batch, pickled
            batch, pickled, size = [], [], 0
    if batch:
        yield batch, pickled


def _schema(source: Source) -> Schema:
    return Schema(standard=source.standard, from_cells=source.kind == TABLE)


def _write(source: Source, entry: cache.Entry, findings: Findings) -> None:
    """In two passes, by way of a file: the columns are known only at the end."""
    from tqdm import tqdm

    schema, batches = _schema(source), 0
    with tempfile.TemporaryFile(dir=entry.folder) as spool:
        rows = tqdm(source.rows(findings), desc=f'Reading {source.path.name}', unit=' rows', delay=1)
        for batch, pickled in _batches(iter(rows)):
            schema.observe(batch)
            pickle.dump(pickled, spool)
            batches += 1
        if not batches:
            raise findings.nothing_left(str(source.path))
        spool.seek(0)
        features = schema.features()
        entry.write(schema.table([pickle.loads(row) for row in pickle.load(spool)], features) for _ in range(batches))


def mapped(source: Source, *, reuse: bool, strict: bool, with_places: bool) -> Dataset:
    def state() -> tuple[int, int]:
        return source.path.stat().st_size, source.path.stat().st_mtime_ns

    before = state()
    options = (source.kind, source.standard, source.given_columns, source.keep and sorted(source.keep), ENCODING.get())
    entry = cache.Entry(cache.ROWS, str(source.path.absolute()), cache.file_digest(source.path), options)
    if not (reuse and (findings := entry.findings())):
        findings = Findings(strict=strict)
        with entry.writing(findings):
            _write(source, entry, findings)
            if state() != before:
                raise Malformed(source.path, None, 'It changed while it was being read. Start again.')
    findings.announce(strict)
    dataset = entry.open()
    return dataset if with_places or not source.standard else dataset.remove_columns(PLACE)


class _Stream:
    """The first batch fixes the columns."""

    def __init__(self, source: Source, strict: bool) -> None:
        self._source, self._strict, self._schema = source, strict, _schema(source)
        findings = Findings(strict=strict)
        first = list(itertools.islice(self._rows(findings), BATCH_ROWS))
        if not first:
            raise findings.nothing_left(str(source.path))
        self._schema.observe(first)
        self.features = self._schema.features()

    def _rows(self, findings: Findings) -> Iterator[Row]:
        return ({key: value for key, value in row.items() if key != PLACE} for row in self._source.rows(findings))

    def __call__(self) -> Iterator[tuple[object, Table]]:
        findings = Findings(strict=self._strict, aloud=True)
        for index, (batch, _) in enumerate(_batches(self._rows(findings))):
            try:
                filled = {key for row in batch for key, value in row.items() if value is not None}
                if late := filled - set(self.features):
                    raise ValueError(f'{", ".join(sorted(late))} is new')
                yield datasets.builder.Key(0, index), self._schema.table(batch, self.features)
            except (pa.ArrowException, ValueError, KeyError) as error:
                problem = f'Its columns change after the first {BATCH_ROWS} rows ({error}). Leave --streaming out.'
                raise Malformed(self._source.path, None, problem) from None
        findings.announce(self._strict)


def streamed(source: Source, *, strict: bool) -> Dataset:
    source.sniff_bytes = STREAM_SNIFF_BYTES
    stream = _Stream(source, strict)
    rows = datasets.iterable_dataset.ArrowExamplesIterable(stream, {})
    return datasets.IterableDataset(rows, info=datasets.DatasetInfo(features=stream.features))
