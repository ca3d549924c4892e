"""Rows that upstream reads, from Parquet, folders and hubs. Those in another tool's format get the reader's help."""

import copy
import functools

from swift_guard.data.reading import layouts
from swift_guard.data.reading.columns import MESSAGES, Columns
from swift_guard.data.reading.plain import are_plain
from swift_guard.data.reading.rows import Standardiser
from swift_guard.log import warn_once
from swift_guard.upstream import Original, Row

_SHARED_BY_A_PAIR = ('images', 'videos', 'audios', 'objects', 'tools')


@functools.cache
def _standardiser() -> Standardiser:
    return Standardiser(Columns({}), lambda what: warn_once(f'The dataset has {what}, which is left out of training.'))


def _is_upstreams_own(fields: Row) -> bool:
    texts = [fields.get('query'), fields.get('response')]
    structured = any(isinstance(text[0] if isinstance(text, list) and text else text, dict) for text in texts)
    return layouts.KEYS.isdisjoint(fields) and (are_plain(fields[MESSAGES]) if MESSAGES in fields else not structured)


class Translating:
    """In place of one preprocessor's `preprocess`. Worker processes get a copy."""

    def __init__(self, preprocess: Original[Row | None]) -> None:
        self._preprocess = preprocess

    def __call__(self, fields: Row) -> Row | None:
        if _is_upstreams_own(fields):
            return self._preprocess(fields)
        try:
            row = _standardiser()(copy.deepcopy(fields))[0]
        except Exception:  # upstream then keeps the row as it would have, or says why it cannot
            return self._preprocess(fields)
        # Upstream's writer wants every batch to have the columns and the types of the first.
        is_pair = 'rejected_response' in row and 'rejected_response' not in fields
        if is_pair and fields.keys().isdisjoint(_SHARED_BY_A_PAIR):
            asked = max(index for index, message in enumerate(row[MESSAGES]) if message['role'] == 'user') + 1
            answer = row.pop('rejected_response')
            turns = [{'role': 'assistant', 'content': answer}] if isinstance(answer, str) else answer
            row['rejected_messages'] = row[MESSAGES][:asked] + turns
        others = (key for key in fields if key not in ('system', 'query', 'response', 'history', 'rejected_response'))
        return {key: fields[key] for key in others} | row
