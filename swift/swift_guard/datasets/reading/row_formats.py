"""Translate the columns of other tools and of well-known public datasets into columns that the reader knows."""

from typing import Any, NamedTuple

from swift_guard.datasets.findings import UnusableRow
from swift_guard.datasets.reading.ambiguity import AmbiguousAnswer, columns_flag, may_wrap_text
from swift_guard.datasets.reading.columns import normalise_name
from swift_guard.datasets.reading.message_formats import as_json_text
from swift_guard.upstream import Row


class _NamedPair(NamedTuple):
    """A preference format in which a column's name says which answer is better."""

    better: str
    worse: str


class _VotedPair(NamedTuple):
    """A preference format with two answer columns, and a third column that says which answer is better."""

    first: str
    second: str
    vote: str
    votes_for_first: tuple[str, ...]  # as text, because a CSV file has no numbers
    votes_for_second: tuple[str, ...]
    prompt: str | None = None  # the prompt's column, where upstream would not take it for the prompt


_NAMED_PAIRS = (
    _NamedPair('preferred_output', 'non_preferred_output'),  # OpenAI
    _NamedPair('response_j', 'response_k'),  # Stack Exchange Paired
    _NamedPair('chosen_response', 'rejected_response'),  # Argilla
)
_VOTED_PAIRS = (
    # PKU-SafeRLHF
    _VotedPair('response_0', 'response_1', 'better_response_id', ('0',), ('1',)),
    # Stanford Human Preferences (SHP)
    _VotedPair('human_ref_A', 'human_ref_B', 'labels', ('1',), ('0',), prompt='history'),
    # HelpSteer3
    _VotedPair('response1', 'response2', 'overall_preference', ('-3', '-2', '-1'), ('1', '2', '3'), prompt='context'),
    # Chatbot Arena
    _VotedPair('conversation_a', 'conversation_b', 'winner', ('model_a',), ('model_b',)),
)

# A row that has none of these keys needs no translation.
SPECIAL_KEYS = frozenset(
    ['functions', 'kto_tag', 'segments', 'chosen']
    + [pair.better for pair in _NAMED_PAIRS]
    + [pair.first for pair in _VOTED_PAIRS]
)

# Columns that may say which of two answers is better.
_VOTE_COLUMNS = ('label', 'labels', 'preference', 'preferred', 'winner', 'choice')
# How the names of columns with candidate answers begin, as in `answer_a` and `response1`, or just `a`.
_ANSWER_STEMS = ('', 'response', 'answer', 'output', 'completion', 'option', 'candidate', 'summary')


def translate_columns(fields: Row, *, has_question: bool, has_answer: bool) -> Row:
    """Return a copy of the row with other tools' columns translated.

    A row that has an answer already keeps it, because its other columns may then mean something else.
    """
    row = dict(fields)

    # OpenAI's preference format nests the messages under `input`, which upstream may have renamed to `query`.
    for key in ('input', 'query'):
        if isinstance(row.get(key), dict) and 'messages' in row[key] and 'preferred_output' in row:
            row.update(row.pop(key))

    if not has_answer and row.get('chosen') is None:
        _translate_named_pairs(row)
        _translate_voted_pairs(row, has_question)

    # OpenAI's older name for tools.
    if 'messages' in row and row.get('functions') and _are_functions(row['functions']) and not row.get('tools'):
        row['tools'] = [{'type': 'function', 'function': function} for function in row.pop('functions')]

    # LLaMA-Factory's name for KTO's label.
    if 'kto_tag' in row and row.get('label') is None:
        row['label'] = row.pop('kto_tag')

    # axolotl's format for text without a chat template.
    if not has_question and not has_answer and _are_labelled_segments(row.get('segments')):
        parts = [{'type': 'text', **segment} for segment in row.pop('segments')]
        row['messages'] = [{'role': 'assistant', 'content': parts}]
    return row


def require_answers_in_the_pair(row: Row) -> None:
    """Raise `AmbiguousAnswer` if `chosen` and `rejected` hold only the names or indices of answers in other columns."""
    if _points_to_an_answer(row['chosen'], row) and _points_to_an_answer(row['rejected'], row):
        raise AmbiguousAnswer(
            "'chosen' and 'rejected' seem to point to answers in other columns. Put the answers' text into them"
        )


def answer_as_text(answer: object) -> object:
    """Return an answer that is an object, or a list of objects, as JSON text. Return any other answer unchanged.

    Upstream itself accepts an object with `token_ids`, and takes one answer from a list of texts.
    """
    is_object = isinstance(answer, dict) and 'token_ids' not in answer
    is_list_of_objects = isinstance(answer, list) and answer and all(isinstance(item, dict) for item in answer)
    if not is_object and not is_list_of_objects:
        return answer
    if may_wrap_text(answer):
        raise AmbiguousAnswer(
            'Its answer is an object or a list that may only wrap the text. Write the answer as a string, '
            f'or name another column, as in {columns_flag("COLUMN", "response")}'
        )
    return as_json_text(answer)


def _translate_named_pairs(row: Row) -> None:
    """Rename the two answers of a format in _NAMED_PAIRS to `chosen` and `rejected`."""
    for pair in _NAMED_PAIRS:
        if pair.better not in row or pair.worse not in row:
            continue
        vote_columns = [name for name in _VOTE_COLUMNS if row.get(name) is not None]
        # Unlike the other names, `response_j` does not itself say that it is better. A vote may therefore overrule it.
        if vote_columns and pair.better == 'response_j':
            raise _unknown_scale_error(pair.better, pair.worse, vote_columns[0])
        row.update(chosen=row.pop(pair.better), rejected=row.pop(pair.worse))


def _translate_voted_pairs(row: Row, has_question: bool) -> None:
    """Rename the two answers of a format in _VOTED_PAIRS to `chosen` and `rejected`, as the row's vote says."""
    for pair in _VOTED_PAIRS:
        if pair.first not in row or pair.second not in row or pair.vote not in row:
            continue
        vote = str(row[pair.vote])
        # Outside HelpSteer3, which has a `context`, a 1 may just as well mean that the first answer won.
        if pair.vote == 'overall_preference' and 'context' not in row and vote in pair.votes_for_second:
            raise _unknown_scale_error(pair.first, pair.second, pair.vote)

        first_answer = row.pop(pair.first)
        second_answer = row.pop(pair.second)
        del row[pair.vote]
        if vote in pair.votes_for_first:
            row.update(chosen=first_answer, rejected=second_answer)
        elif vote in pair.votes_for_second:
            row.update(chosen=second_answer, rejected=first_answer)
        else:
            raise UnusableRow('Neither answer is preferred')

        if pair.prompt and pair.prompt in row:
            if has_question:
                raise AmbiguousAnswer(
                    f'{pair.prompt!r} and another column could each be the prompt. Join them into one'
                )
            row['query'] = row.pop(pair.prompt)


def _unknown_scale_error(first: str, second: str, vote: str) -> AmbiguousAnswer:
    return AmbiguousAnswer(
        f'{vote!r} may say which of {first!r} and {second!r} is better, but its scale is not known. '
        "Write the answers as 'chosen' and 'rejected', or give them those names with --columns"
    )


def _points_to_an_answer(value: object, row: Row) -> bool:
    """Tell whether a value of `chosen` or `rejected` is the name or the index of an answer in another column."""
    if not isinstance(value, str):
        return False
    pointer = normalise_name(value)
    for key, other_value in row.items():
        name = normalise_name(key)
        # As in "a" beside the column `answer_a`.
        if pointer and name.endswith(pointer) and name.removesuffix(pointer).rstrip('_ ') in _ANSWER_STEMS:
            return True
        # As in "1" beside the list `responses`.
        if pointer.isdigit() and isinstance(other_value, list) and name.removesuffix('s') in (*_ANSWER_STEMS, 'choice'):
            return True
    return False


def _are_labelled_segments(value: Any) -> bool:
    """Tell whether a value is a list of axolotl's `segments`, each with a boolean `label` for training on it."""
    if not isinstance(value, list):
        return False
    return all(isinstance(segment, dict) and isinstance(segment.get('label'), bool) for segment in value)


def _are_functions(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(function, dict) and 'name' in function for function in value)
