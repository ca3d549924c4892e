"""Encode every row of a dataset once, to find the rows that fail and the lengths of the others.

`swift-guard data` needs this where preparation does not show them: under lazy tokenisation, where the job encodes a
row only when it fetches it, and where ms-swift drops rows without listing them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from swift_guard.datasets import media
from swift_guard.datasets.findings import Finding
from swift_guard.datasets.tokens import encoder, tokenising
from swift_guard.preflight import counting
from swift_guard.upstream import Dataset, Row, Template

_BATCH_ROWS = 100  # the rows that a worker process gets at a time

# Forked workers inherit these two, so the template does not need to be picklable.
_rows_and_template: tuple[Dataset, Template] | None = None


@dataclass
class TrialResult:
    """The result of encoding a dataset's rows: their lengths, their token counts and the rows that fail."""

    failed: list[Finding] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # for each encoded row, the tokens of its longest sequence
    first_encoded_index: int | None = None
    tokens: int = 0
    supervised_tokens: int = 0
    unchecked_rows: int = 0  # rows with a URL, which is not fetched

    def add(self, later: 'TrialResult') -> None:
        """Add the result for rows that come later in the dataset."""
        self.failed += later.failed
        self.lengths += later.lengths
        self.tokens += later.tokens
        self.supervised_tokens += later.supervised_tokens
        self.unchecked_rows += later.unchecked_rows
        if self.first_encoded_index is None:
            self.first_encoded_index = later.first_encoded_index


def encode_row(template: Template, row: Row) -> Row:
    """Return the sample that the job would get for this row."""
    import msgspec

    if row.get(encoder.TOKENS):
        return msgspec.msgpack.decode(row[encoder.TOKENS])
    return template.encode(encoder.for_template(row), return_length=True)


def _encode_batch(start: int) -> TrialResult:
    """Encode the batch of rows that begins at the index `start`."""
    assert _rows_and_template
    rows, template = _rows_and_template
    result = TrialResult()
    for index in range(start, min(start + _BATCH_ROWS, len(rows))):
        row = rows[index]
        if media.has_url(row):
            result.unchecked_rows += 1
            continue
        try:
            sample = encode_row(template, row)
        except Exception as error:
            result.failed.append(media.finding_for(error, row, index))
            continue

        count = counting.count_sample_tokens(sample)
        result.tokens += count.total
        result.supervised_tokens += count.supervised
        result.lengths.append(max(sample['lengths']))
        if result.first_encoded_index is None:
            result.first_encoded_index = index
    return result


def _encode_batches(starts: range, processes: int) -> Iterator[TrialResult]:
    """Yield the result of each batch, in order."""
    if processes <= 1:
        yield from map(_encode_batch, starts)
        return
    with tokenising.forked_pool(processes) as pool:
        yield from pool.map(_encode_batch, starts)


def encode_all(rows: Dataset, template: Template, max_processes: int) -> TrialResult:
    """Encode every row whose media need no download, and return the lengths and the rows that fail."""
    from tqdm import tqdm

    global _rows_and_template
    _rows_and_template = (rows, template)

    starts = range(0, len(rows), _BATCH_ROWS)
    batch_results = _encode_batches(starts, min(max_processes, len(starts)))
    result = TrialResult()
    for batch_result in tqdm(batch_results, total=len(starts), desc='Checking rows', unit=' batches', delay=1):
        result.add(batch_result)

    _rows_and_template = None
    return result
