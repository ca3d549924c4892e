"""Run `template.encode` on a batch of rows, and serialise each result that can safely replace a later call."""

import pickle
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from swift_guard.datasets.findings import UnusableRow
from swift_guard.patching.temporary import gc_paused
from swift_guard.upstream import IGNORE_INDEX, Row, Template, np, torch

TOKENS = '_swift_guard_tokens'  # the column that holds a row's serialised sample
MEDIA = ('images', 'videos', 'audios', 'objects')  # upstream's media columns; a name may have a prefix

_COLUMN_PREFIX = '_swift_guard'  # of every column that we add
_RECHECKED_ROWS = 4  # per batch, the rows that are encoded a second time without the shortcuts
_INTEGER_LIST_KEYS = ('input_ids', 'labels', 'lengths')  # a key may have a prefix, as in `chosen_labels`

Shortcuts = Callable[[Template], AbstractContextManager[None]]  # see encoding_shortcuts.py


class EncodedRow(NamedTuple):
    """The result of encoding one row. All fields are None for a row that is left for the training loop to encode."""

    lengths: list[int] | None = None  # of each sequence; a preference pair has two
    serialised: bytes | None = None  # the sample, if it is safe to store
    error: Exception | None = None


class Unsupervised(UnusableRow):
    """The row has no token that counts towards the loss."""


def encode_batch(template: Template, rows: list[Row], skip_media: bool, shortcuts: Shortcuts) -> list[EncodedRow]:
    """Encode the rows with the template, and return each row's lengths and serialised tokens, or its error.

    Only their lengths are kept if the template drew a random number, or if the shortcuts changed the tokens.
    """
    random_state_before = _random_state()
    # The garbage collector is paused because it would walk over every list of tokens.
    with shortcuts(template), gc_paused():
        results = [_encode(template, row, skip_media) for row in rows]

    if _random_state() == random_state_before and _first_rows_encode_again(template, rows, results):
        return results
    return [result._replace(serialised=None) for result in results]


def still_encodes_to(template: Template, row: Row, serialised: bytes) -> bool:
    """Tell whether encoding the row now gives this serialised sample."""
    return _encode(template, row, skip_media=False).serialised == serialised


def for_template(row: Row) -> Row:
    """Return the row as the template should see it: without our columns, and without empty `rejected_*` columns.

    A table has the columns of all its rows. Upstream would take an empty `rejected_*` column for a rejected response.
    """
    template_input = {}
    for key, value in row.items():
        if key.startswith(_COLUMN_PREFIX):
            continue
        if value is None and key.startswith('rejected_'):
            continue
        template_input[key] = value
    return template_input


def has_media(row: Row) -> bool:
    """Tell whether the row has media columns, or content parts that may hold media."""
    for message in row.get('messages') or ():
        if isinstance(message.get('content'), list):
            return True
    return any(value for key, value in row.items() if key.endswith(MEDIA))


def require_supervised_token(template: Template, encoded: Row) -> None:
    """Raise `Unsupervised` if the sample has no token that counts towards the loss."""
    if template.task_type != 'causal_lm':
        return
    label_keys = ['labels', 'chosen_labels']
    if template.mode == 'rlhf':
        label_keys.append('rejected_labels')
    for key in label_keys:
        labels = encoded.get(key)
        # Search from the end, where the response is.
        if isinstance(labels, list) and all(label == IGNORE_INDEX for label in reversed(labels)):
            raise Unsupervised('It has no supervised token')


def _random_state() -> tuple[object, ...]:
    """Return the state of the global generators, in a format that `==` can compare."""
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def _encode(template: Template, row: Row, skip_media: bool) -> EncodedRow:
    """Encode one row. An error is returned, not raised."""
    row_has_media = has_media(row)
    if row_has_media and skip_media:
        return EncodedRow()

    try:
        if template.mode == 'rlhf' and not any(key.startswith('rejected_') for key in row):
            raise UnusableRow('It has no rejected answer')
        sample = template.encode(row, return_length=True)
        require_supervised_token(template, sample)
        lengths = sample['lengths']
    except Exception as error:
        return EncodedRow(error=error)

    # With `--remove_unused_columns false`, a sample includes the row's other columns as they are at each fetch.
    if row_has_media or not template.remove_unused_columns:
        return EncodedRow(lengths)
    return EncodedRow(lengths, _serialise(sample))


def _first_rows_encode_again(template: Template, rows: list[Row], results: list[EncodedRow]) -> bool:
    """Tell whether the first few stored rows give the same samples when they are encoded a second time."""
    stored = [(row, result.serialised) for row, result in zip(rows, results, strict=True) if result.serialised]
    return all(still_encodes_to(template, row, serialised) for row, serialised in stored[:_RECHECKED_ROWS])


def _serialise(sample: object) -> bytes | None:
    """Return the sample as MessagePack, or None if that would not decode to the same sample.

    Pickle is not used, because a cache may be shared between users, and loading a pickle can run code.
    """
    import msgspec

    try:
        serialised = msgspec.msgpack.encode(sample)
    except (TypeError, OverflowError):  # the sample holds a tensor, for example
        return None
    # The usual sample is known to decode correctly, which saves the time to try it.
    if _has_only_integers(sample) or msgspec.msgpack.decode(serialised) == sample:
        return serialised
    return None


def _has_only_integers(sample: object) -> bool:
    """Tell whether each value of the sample is an integer, or one of upstream's lists of integers."""
    if not isinstance(sample, dict):
        return False
    for key, value in sample.items():
        is_integer_list = type(value) is list and key.endswith(_INTEGER_LIST_KEYS)
        if not is_integer_list and type(value) is not int:
            return False
    return True
