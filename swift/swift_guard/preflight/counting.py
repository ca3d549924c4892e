"""Count the tokens of a dataset, and the validation rows that are also training rows."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from swift_guard.datasets.tokens.encoder import MEDIA, TOKENS
from swift_guard.upstream import IGNORE_INDEX, Dataset, Json, Row, np

SAMPLED_ROWS = 1000  # how many rows are encoded to estimate the tokens of a dataset whose tokens are not stored

# The endings of the names of the columns that decide what a row trains.
_CONTENT_COLUMNS = ('messages', 'rejected_response', 'tools', *MEDIA)


class TokenCount(NamedTuple):
    total: int
    supervised: int  # the tokens that count towards the loss


def unwrapped(dataset: Dataset) -> Dataset:
    """Return the Hugging Face dataset inside a wrapper that encodes rows on access, or else the dataset itself."""
    return getattr(dataset, 'dataset', dataset)


def count_sample_tokens(sample: Row) -> TokenCount:
    """Count the tokens of one encoded sample. A preference pair counts both of its responses."""
    total = 0
    supervised = 0
    for name, value in sample.items():
        if name.endswith('input_ids') and value is not None:
            total += len(value)
        elif name.endswith('labels') and isinstance(value, list):
            labels = value[1:]  # the first token is never predicted
            supervised += len(labels) - labels.count(IGNORE_INDEX)
    return TokenCount(total, supervised)


def count_dataset_tokens(dataset: Dataset | None) -> Json:
    """Return the `tokens` entry of the report.

    If tokens are not stored, as for rows with media, a large dataset is estimated from a random sample of its rows.
    """
    if not dataset:
        return {'total': 0, 'supervised': 0, 'exact': True}

    row_count = len(dataset)
    rows = unwrapped(dataset)
    all_stored = TOKENS in rows.column_names and not rows.data.column(TOKENS).null_count
    exact = all_stored or row_count <= SAMPLED_ROWS
    indices: Sequence[int] = range(row_count)
    if not exact:
        indices = np.random.default_rng(0).choice(row_count, SAMPLED_ROWS, replace=False).tolist()

    total = 0
    supervised = 0
    for index in indices:
        count = count_sample_tokens(dataset[index])
        total += count.total
        supervised += count.supervised
    scale = row_count / len(indices)
    return {'total': round(total * scale), 'supervised': round(supervised * scale), 'exact': exact}


def _row_digests(dataset: Dataset) -> Iterator[bytes]:
    """Yield a digest of each row's content. Equal rows get equal digests, whichever files they came from."""
    rows = unwrapped(dataset)
    columns = sorted(name for name in rows.column_names if name.endswith(_CONTENT_COLUMNS))
    for batch in rows.select_columns(columns).iter(batch_size=1000):
        for values in zip(*batch.values(), strict=True):
            content = {name: value for name, value in zip(batch, values, strict=True) if value}
            content['messages'] = [(turn['role'], turn['content']) for turn in content.get('messages', ())]
            text = json.dumps(content, default=repr, sort_keys=True)
            yield hashlib.blake2b(text.encode(), digest_size=16).digest()


def count_shared_rows(train: Dataset | None, validation: Dataset | None) -> int:
    """Count the validation rows that are also training rows."""
    if not train or not validation:
        return 0
    validation_counts = Counter(_row_digests(validation))
    # `pop` counts a validation row only once, even if the training data has it several times.
    return sum(validation_counts.pop(digest, 0) for digest in _row_digests(train))
