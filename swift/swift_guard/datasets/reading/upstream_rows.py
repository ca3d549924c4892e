"""Translate the rows that upstream reads itself: those of Parquet files, folders and hub datasets.

A row in one of upstream's own formats goes to upstream's preprocessor as before. A row in another tool's format goes
through the same `Standardiser` as the rows of a local JSON file.
"""

import copy
import functools

from swift_guard.datasets.findings import UnusableRow
from swift_guard.datasets.reading import row_formats
from swift_guard.datasets.reading.ambiguity import AmbiguousFile
from swift_guard.datasets.reading.columns import MESSAGES, Columns
from swift_guard.datasets.reading.fast_path import are_simple_messages
from swift_guard.datasets.reading.implicit_prompts import ImplicitPrompts
from swift_guard.datasets.reading.standardiser import Standardiser
from swift_guard.errors import SwiftGuardError
from swift_guard.log import warn_once
from swift_guard.upstream import Dataset, Original, Row, datasets

# With `rejected_response`, upstream uses these columns for both sides of a pair. With `rejected_messages` it does not.
_COLUMNS_SHARED_BY_A_PAIR = ('images', 'videos', 'audios', 'objects', 'tools')
# Standardising moves the content of these columns into the messages.
_CONSUMED_COLUMNS = ('system', 'query', 'response', 'history', 'rejected_response')
_CHECKED_PAIRS = 1000  # the first rows of a dataset, which show whether its pairs have implicit prompts


class TranslatingPreprocess:
    """Replaces the `preprocess` method of one of upstream's preprocessors. Worker processes get a pickled copy."""

    def __init__(self, upstream_preprocess: Original[Row | None]) -> None:
        self._upstream_preprocess = upstream_preprocess

    def __call__(self, fields: Row) -> Row | None:
        """Return the standard row. A row that we cannot translate goes to upstream, which reads it or drops it."""
        if _is_in_upstream_format(fields):
            return self._upstream_preprocess(fields)

        standardiser = _shared_standardiser()
        standardiser.implicit_prompts = ImplicitPrompts()  # the rows of other datasets are no evidence about this one
        try:
            row, no_answer_reason = standardiser.standardise(copy.deepcopy(fields))
        except Exception as error:
            if isinstance(error, (AmbiguousFile, UnusableRow)):
                reason = str(error).rstrip('.')
                warn_once(
                    f"A row of the dataset cannot be converted to ms-swift's format: {reason}. Such rows go to "
                    'ms-swift unchanged, which may misread or drop them. Correct or remove them.'
                )
            return self._upstream_preprocess(fields)
        if no_answer_reason:
            warn_once(
                f'A row of the dataset has no answer that SFT can train on: {no_answer_reason}. Such rows stay in '
                'the dataset, because GRPO and GKD need no answer. For SFT, correct or remove them.'
            )

        # Upstream's writer needs every batch to have the columns and the types of the first batch. A rejected response
        # may be a text in one row and a list in another, but `rejected_messages` is always a list.
        became_a_pair = 'rejected_response' in row and 'rejected_response' not in fields
        if became_a_pair and fields.keys().isdisjoint(_COLUMNS_SHARED_BY_A_PAIR):
            _convert_to_rejected_messages(row)
        other_columns = {key: value for key, value in fields.items() if key not in _CONSUMED_COLUMNS}
        return {**other_columns, **row}


def require_unambiguous_pairs(dataset: Dataset) -> None:
    """Raise if the dataset has preference pairs whose prompt is unclear. Upstream would drop them and not say why."""
    if not isinstance(dataset, datasets.Dataset) or row_formats.SPECIAL_KEYS.isdisjoint(dataset.column_names):
        return
    columns = Columns({})
    plan = columns.plan(tuple(dataset.column_names))
    meanings = {*plan.renames.values(), *plan.conflicts}
    if not meanings <= {'chosen', 'rejected', 'system'}:
        return  # upstream finds a question or an answer

    standardiser = Standardiser(columns, report_left_out=lambda what: None)
    try:
        for fields in dataset.with_format('arrow')[:_CHECKED_PAIRS].to_pylist():
            try:
                standardiser.standardise(fields)
            except AmbiguousFile:
                raise
            except Exception:  # a problem of this row alone, which upstream drops
                continue
        standardiser.implicit_prompts.require_a_consistent_file()
    except AmbiguousFile as error:
        raise SwiftGuardError(f'A dataset of preference pairs cannot be read. {error}') from None


@functools.cache
def _shared_standardiser() -> Standardiser:
    """Return this process's standardiser. It is kept out of `TranslatingPreprocess`, which must be picklable."""

    def warn_of_left_out(what: str) -> None:
        warn_once(f'The dataset has {what}, which is ignored in training. This does not drop the row.')

    return Standardiser(Columns({}), warn_of_left_out)


def _is_in_upstream_format(fields: Row) -> bool:
    """Tell whether upstream's preprocessor reads this row correctly without help."""
    if not row_formats.SPECIAL_KEYS.isdisjoint(fields):
        return False
    if MESSAGES in fields:
        return are_simple_messages(fields[MESSAGES])
    return not any(_holds_objects(fields.get(name)) for name in ('query', 'response', 'history'))


def _holds_objects(value: object) -> bool:
    """Tell whether a value is a dict, or a list that starts with one."""
    if isinstance(value, list) and value:
        return isinstance(value[0], dict)
    return isinstance(value, dict)


def _convert_to_rejected_messages(row: Row) -> None:
    """Replace the row's `rejected_response` with the entire rejected dialogue."""
    messages = row[MESSAGES]
    last_question = max(index for index, message in enumerate(messages) if message['role'] == 'user')
    rejected = row.pop('rejected_response')
    if isinstance(rejected, str):
        rejected = [{'role': 'assistant', 'content': rejected}]
    row['rejected_messages'] = messages[: last_question + 1] + rejected
