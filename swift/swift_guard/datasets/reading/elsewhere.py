"""Rows that upstream reads, from Parquet, folders and hubs. Those in another tool's format get the reader's help."""

import copy
import functools

from swift_guard.datasets.findings import Unusable
from swift_guard.datasets.reading import layouts
from swift_guard.datasets.reading.columns import MESSAGES, Columns
from swift_guard.datasets.reading.guesses import Ambiguous
from swift_guard.datasets.reading.implicit_prompts import ImplicitPrompts
from swift_guard.datasets.reading.plain import are_plain
from swift_guard.datasets.reading.rows import Standardiser
from swift_guard.errors import SwiftGuardError
from swift_guard.log import warn_once
from swift_guard.upstream import Dataset, Original, Row, datasets

_SHARED_BY_A_PAIR = ('images', 'videos', 'audios', 'objects', 'tools')
_CHECKED_PAIRS = 1000  # the first rows of a dataset, which show whether its pairs have implicit prompts


@functools.cache
def _standardiser() -> Standardiser:
    return Standardiser(Columns({}), lambda what: warn_once(f'The dataset has {what}, which is left out of training.'))


def require_clear_pairs(dataset: Dataset) -> None:
    """Refuse preference pairs whose prompt cannot be told. Upstream would drop every row, and not say why."""
    if not isinstance(dataset, datasets.Dataset) or layouts.KEYS.isdisjoint(dataset.column_names):
        return
    columns = Columns({})
    plan = columns.plan(tuple(dataset.column_names))
    if not {*plan.renames.values(), *plan.conflicts} <= {'chosen', 'rejected', 'system'}:
        return  # upstream finds a question or an answer
    standardise = Standardiser(columns, lambda what: None)
    try:
        for fields in dataset.with_format('arrow')[:_CHECKED_PAIRS].to_pylist():
            try:
                standardise(fields)
            except Ambiguous:
                raise
            except Exception:  # a fault of one row, which upstream drops
                continue
        standardise.implicit_prompts.require_a_consistent_file()
    except Ambiguous as error:
        raise SwiftGuardError(f'A dataset of preference pairs cannot be read. {error}') from None


def _is_upstreams_own(fields: Row) -> bool:
    texts = [fields.get(name) for name in ('query', 'response', 'history')]
    structured = any(isinstance(text[0] if isinstance(text, list) and text else text, dict) for text in texts)
    return layouts.KEYS.isdisjoint(fields) and (are_plain(fields[MESSAGES]) if MESSAGES in fields else not structured)


class Translating:
    """In place of one preprocessor's `preprocess`. Worker processes get a copy."""

    def __init__(self, preprocess: Original[Row | None]) -> None:
        self._preprocess = preprocess

    def __call__(self, fields: Row) -> Row | None:
        if _is_upstreams_own(fields):
            return self._preprocess(fields)
        standardise = _standardiser()
        standardise.implicit_prompts = ImplicitPrompts()  # the rows of other datasets are no evidence about this one
        try:
            row, doubt = standardise(copy.deepcopy(fields))
        except Exception as error:  # upstream then keeps the row as it would have, or says why it cannot
            if isinstance(error, (Ambiguous, Unusable)):
                warn_once(f'A row of the dataset is left for ms-swift to read or drop: {str(error).rstrip(".")}.')
            return self._preprocess(fields)
        if doubt:
            warn_once(f'A row of the dataset has no answer that SFT can train on: {doubt}.')
        # Upstream's writer wants every batch to have the columns and the types of the first.
        is_pair = 'rejected_response' in row and 'rejected_response' not in fields
        if is_pair and fields.keys().isdisjoint(_SHARED_BY_A_PAIR):
            asked = max(index for index, message in enumerate(row[MESSAGES]) if message['role'] == 'user') + 1
            answer = row.pop('rejected_response')
            turns = [{'role': 'assistant', 'content': answer}] if isinstance(answer, str) else answer
            row['rejected_messages'] = row[MESSAGES][:asked] + turns
        others = (key for key in fields if key not in ('system', 'query', 'response', 'history', 'rejected_response'))
        return {key: fields[key] for key in others} | row
