"""Encode the rows that a job encodes only when it fetches them, to find those that fail and the others' lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from swift_guard.datasets import media
from swift_guard.datasets.findings import Finding
from swift_guard.datasets.tokens import encoder, tokenising
from swift_guard.preflight import counting
from swift_guard.upstream import Dataset, Row, Template

_BATCH_ROWS = 100


@dataclass
class Survey:
    """What encoding each row of a dataset has shown."""

    failed: list[Finding] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # of the longest sequence of each row that was encoded
    first_encoded: int | None = None  # that row's index
    tokens: int = 0
    supervised: int = 0
    unchecked: int = 0  # rows with a URL, which is not fetched

    def add(self, later: 'Survey') -> None:
        self.failed += later.failed
        self.lengths += later.lengths
        self.tokens += later.tokens
        self.supervised += later.supervised
        self.unchecked += later.unchecked
        if self.first_encoded is None:
            self.first_encoded = later.first_encoded


def encode(template: Template, row: Row) -> Row:
    """Return the sample that the job would get for this row."""
    import msgspec

    if row.get(encoder.TOKENS):
        return msgspec.msgpack.decode(row[encoder.TOKENS])
    return template.encode(encoder.cleaned(row), return_length=True)


_work: tuple[Dataset, Template] | None = None  # forked workers inherit it, so the template need not be picklable


def _of_a_batch(start: int) -> Survey:
    assert _work
    rows, template = _work
    survey = Survey()
    for index in range(start, min(start + _BATCH_ROWS, len(rows))):
        row = rows[index]
        if media.has_url(row):
            survey.unchecked += 1
            continue
        try:
            sample = encode(template, row)
        except Exception as error:
            survey.failed.append(media.finding_for(error, row, index))
            continue
        tokens, supervised = counting.tokens_of(sample)
        survey.add(Survey([], [max(sample['lengths'])], index, tokens, supervised))
    return survey


def _batches(starts: range, processes: int) -> Iterator[Survey]:
    if processes <= 1:
        yield from map(_of_a_batch, starts)
        return
    with tokenising.workers(processes) as pool:
        yield from pool.map(_of_a_batch, starts)


def of(rows: Dataset, template: Template, processes: int) -> Survey:
    """Encode every row that has no URL, in up to so many processes."""
    from tqdm import tqdm

    global _work
    _work = rows, template
    starts = range(0, len(rows), _BATCH_ROWS)
    survey = Survey()
    batches = _batches(starts, min(processes, len(starts)))
    for batch in tqdm(batches, total=len(starts), desc='Checking rows', unit=' batches', delay=1):
        survey.add(batch)
    _work = None
    return survey
