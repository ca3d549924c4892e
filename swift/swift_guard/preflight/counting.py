"""Count the tokens of a dataset, and the rows that it shares with another."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator

from swift_guard.datasets.tokens.encoder import MEDIA, TOKENS
from swift_guard.upstream import IGNORE_INDEX, Dataset, Json, Row, np

SAMPLED_ROWS = 1000


def tokens_of(encoded: Row) -> tuple[int, int]:
    """All of them, and those that a loss is taken on. A pair counts both answers."""
    inputs = [value for name, value in encoded.items() if name.endswith('input_ids') and value is not None]
    labels = [value for name, value in encoded.items() if name.endswith('labels') and isinstance(value, list)]
    return sum(map(len, inputs)), sum(len(each[1:]) - each[1:].count(IGNORE_INDEX) for each in labels)


def tokens(dataset: Dataset | None) -> Json:
    """From a sample where tokens are not stored, as for rows with media."""
    if not dataset:
        return {'total': 0, 'supervised': 0, 'exact': True}
    count, rows = len(dataset), getattr(dataset, 'dataset', dataset)
    stored = TOKENS in rows.column_names and not rows.data.column(TOKENS).null_count
    exact = stored or count <= SAMPLED_ROWS
    chosen = range(count) if exact else np.random.default_rng(0).choice(count, SAMPLED_ROWS, replace=False).tolist()
    total = supervised = 0
    for own, learned in (tokens_of(dataset[index]) for index in chosen):
        total, supervised = total + own, supervised + learned
    scale = count / len(chosen)
    return {'total': round(total * scale), 'supervised': round(supervised * scale), 'exact': exact}


def _digests(dataset: Dataset) -> Iterator[bytes]:
    """Of what is trained on, whichever file a row came from."""
    rows = getattr(dataset, 'dataset', dataset)
    names = sorted(
        name for name in rows.column_names if name.endswith(('messages', 'rejected_response', 'tools', *MEDIA))
    )
    for batch in rows.select_columns(names).iter(batch_size=1000):
        for values in zip(*batch.values(), strict=True):
            said = {name: value for name, value in zip(batch, values, strict=True) if value}
            said['messages'] = [(turn['role'], turn['content']) for turn in said.get('messages', ())]
            yield hashlib.blake2b(json.dumps(said, default=repr, sort_keys=True).encode(), digest_size=16).digest()


def shared_rows(train: Dataset | None, validation: Dataset | None) -> int:
    """The validation rows that are training rows too."""
    if not train or not validation:
        return 0
    held_out = Counter(_digests(validation))
    return sum(held_out.pop(digest, 0) for digest in _digests(train))
