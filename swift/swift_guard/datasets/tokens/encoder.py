"""Run `template.encode` on a batch of rows, and pack what can stand in for a later call."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from swift_guard.datasets.findings import Unusable
from swift_guard.patching.temporary import gc_paused
from swift_guard.upstream import IGNORE_INDEX, Row, Template, np, torch

TOKENS = '_swift_guard_tokens'
MEDIA = ('images', 'videos', 'audios', 'objects')
_REPEATED_ROWS = 4
_LISTS_OF_INTS = ('input_ids', 'labels', 'lengths')
Shortcuts = Callable[[Template], AbstractContextManager[None]]  # faster ways to the same tokens


class Encoded(NamedTuple):
    lengths: list[int] | None = None
    packed: bytes | None = None
    error: Exception | None = None


class Unsupervised(Unusable):
    pass


def cleaned(row: Row) -> Row:
    """Without our columns, and the empty ones that only other rows use, which upstream would take for an answer."""
    return {
        key: value
        for key, value in row.items()
        if not key.startswith('_swift_guard' if value is not None else ('_swift_guard', 'rejected_'))
    }


def pack(encoded: object) -> bytes | None:
    """None unless unpacking gives the same back. Not pickle: a cache may be shared."""
    import msgspec

    try:
        packed = msgspec.msgpack.encode(encoded)
    except (TypeError, OverflowError):
        return None
    only_tokens = isinstance(encoded, dict) and all(
        type(value) is int or (type(value) is list and key.endswith(_LISTS_OF_INTS)) for key, value in encoded.items()
    )
    return packed if only_tokens or msgspec.msgpack.decode(packed) == encoded else None


def has_media(row: Row) -> bool:
    in_blocks = any(isinstance(message.get('content'), list) for message in row.get('messages') or ())
    return in_blocks or any(value for key, value in row.items() if key.endswith(MEDIA))


def _random_state() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


@contextmanager
def random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def require_an_answer(template: Template, encoded: Row) -> None:
    """Raise `Unsupervised` if the sample has no token that counts towards the loss."""
    names = ('labels', 'chosen_labels', *(['rejected_labels'] if template.mode == 'rlhf' else []))
    for name in names if template.task_type == 'causal_lm' else ():
        labels = encoded.get(name)
        if isinstance(labels, list) and all(label == IGNORE_INDEX for label in reversed(labels)):
            raise Unsupervised('It has no supervised token')


def _encode(template: Template, row: Row, skip_media: bool) -> Encoded:
    media = has_media(row)
    if media and skip_media:
        return Encoded()
    try:
        if template.mode == 'rlhf' and not any(key.startswith('rejected_') for key in row):
            raise Unusable('It has no rejected answer')
        encoded = template.encode(row, return_length=True)
        require_an_answer(template, encoded)
        lengths = encoded['lengths']
    except Exception as error:
        return Encoded(error=error)
    # With unused columns kept, the result holds the row as it is at the time of the call.
    return Encoded(lengths, pack(encoded) if template.remove_unused_columns and not media else None)


def still_encodes_to(template: Template, row: Row, packed: bytes) -> bool:
    return _encode(template, row, skip_media=False).packed == packed


def encode_batch(template: Template, rows: list[Row], skip_media: bool, shortcuts: Shortcuts) -> list[Encoded]:
    """Nothing is packed if the template drew a random number, or if upstream's own path gives other tokens."""
    before = _random_state()
    with shortcuts(template), gc_paused():  # which would walk every list of tokens
        results = [_encode(template, row, skip_media) for row in rows]
    stored = [(row, result.packed) for row, result in zip(rows, results, strict=True) if result.packed]
    if _random_state() == before and all(still_encodes_to(template, *each) for each in stored[:_REPEATED_ROWS]):
        return results
    return [result._replace(packed=None) for result in results]
