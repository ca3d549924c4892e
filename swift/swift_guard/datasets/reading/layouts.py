"""Rows of other tools and of well-known public sets, with their columns turned into ones that the reader knows."""

from typing import Any

from swift_guard.datasets.findings import Unusable
from swift_guard.datasets.reading.columns import folded
from swift_guard.datasets.reading.guesses import DoubtfulAnswer, columns_flag, may_wrap_text
from swift_guard.datasets.reading.turns import as_text
from swift_guard.upstream import Row

# The better and the worse answer: OpenAI, Stack Exchange Paired, Argilla.
_PAIRS = (
    ('preferred_output', 'non_preferred_output'),
    ('response_j', 'response_k'),
    ('chosen_response', 'rejected_response'),
)
# Two answers, the column that judges them, and its values for the first and for the second.
_VOTES = (
    ('response_0', 'response_1', 'better_response_id', (0,), (1,)),  # PKU-SafeRLHF
    ('human_ref_A', 'human_ref_B', 'labels', (1,), (0,)),  # SHP
    ('response1', 'response2', 'overall_preference', (-3, -2, -1), (1, 2, 3)),  # HelpSteer3
    ('conversation_a', 'conversation_b', 'winner', ('model_a',), ('model_b',)),  # Chatbot Arena
)
_PROMPTS = {'human_ref_A': 'history', 'response1': 'context'}
KEYS = frozenset({'functions', 'kto_tag', 'segments', 'chosen', *(keys[0] for keys in (*_PAIRS, *_VOTES))})
_JUDGES = ('label', 'labels', 'preference', 'preferred', 'winner', 'choice')
_ANSWER_STEMS = ('', 'response', 'answer', 'output', 'completion', 'option', 'candidate', 'summary')


def _unclear_preference(first: str, second: str, judge: str) -> DoubtfulAnswer:
    return DoubtfulAnswer(
        f'{judge!r} may say which of {first!r} and {second!r} is better, but its scale is not known. '
        "Write the answers as 'chosen' and 'rejected', or give them those names with --columns"
    )


def _name_the_pair(row: Row, asked: bool) -> None:
    """Rename the two answers of a well-known preference dataset to `chosen` and `rejected`."""
    for better, worse in _PAIRS:
        if better not in row or worse not in row:
            continue
        judges = [name for name in _JUDGES if row.get(name) is not None]
        if judges and better == 'response_j':  # unlike the other names, this one does not say which is better
            raise _unclear_preference(better, worse, judges[0])
        row.update(chosen=row.pop(better), rejected=row.pop(worse))
    for first, second, judge, for_first, for_second in _VOTES:
        if not row.keys() >= {first, second, judge}:
            continue
        # Outside HelpSteer3, which has a `context`, a 1 may as well mean that the first answer won.
        if judge == 'overall_preference' and 'context' not in row and str(row[judge]) in ('1', '2', '3'):
            raise _unclear_preference(first, second, judge)
        answers = [row.pop(first), row.pop(second)]
        vote = str(row.pop(judge))
        if vote not in map(str, (*for_first, *for_second)):
            raise Unusable('Neither answer is preferred')
        if vote in map(str, for_second):
            answers.reverse()
        row['chosen'], row['rejected'] = answers
        prompt = _PROMPTS.get(first)
        if prompt and prompt in row:
            if asked:
                raise DoubtfulAnswer(f'{prompt!r} and another column could each be the prompt. Join them into one')
            row['query'] = row.pop(prompt)


def _names_an_answer(value: object, row: Row) -> bool:
    """Tell whether a value of `chosen` or `rejected` is the name or the index of an answer in another column."""
    if not isinstance(value, str):
        return False
    word = folded(value)
    for name, other in row.items():
        name = folded(name)
        if word and name.endswith(word) and name.removesuffix(word).rstrip('_ ') in _ANSWER_STEMS:
            return True
        if word.isdigit() and isinstance(other, list) and name.removesuffix('s') in (*_ANSWER_STEMS, 'choice'):
            return True
    return False


def require_answers_in_the_pair(row: Row) -> None:
    """Raise `DoubtfulAnswer` if `chosen` and `rejected` only point to the answers."""
    if _names_an_answer(row['chosen'], row) and _names_an_answer(row['rejected'], row):
        raise DoubtfulAnswer(
            "'chosen' and 'rejected' seem to point to answers in other columns. Put the answers' text into them"
        )


def _are_labelled_segments(value: Any) -> bool:
    """Tell axolotl's segments, which each say whether they are trained, from others such as a transcript's."""
    if not isinstance(value, list):
        return False
    return all(isinstance(each, dict) and isinstance(each.get('label'), bool) for each in value)


def _are_functions(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and 'name' in each for each in value)


def translated(fields: Row, asked: bool, answered: bool) -> Row:
    """A row that has an answer already keeps it: its other columns may mean something else."""
    row = dict(fields)
    for key in ('input', 'query'):  # which upstream may have renamed it to
        if isinstance(row.get(key), dict) and 'messages' in row[key] and 'preferred_output' in row:
            row.update(row.pop(key))
    if not answered and row.get('chosen') is None:
        _name_the_pair(row, asked)
    if 'messages' in row and row.get('functions') and _are_functions(row['functions']) and not row.get('tools'):
        row['tools'] = [{'type': 'function', 'function': function} for function in row.pop('functions')]
    if 'kto_tag' in row and row.get('label') is None:
        row['label'] = row.pop('kto_tag')
    if not (asked or answered) and _are_labelled_segments(row.get('segments')):  # axolotl's text without a template
        row['messages'] = [{'role': 'assistant', 'content': [{'type': 'text', **each} for each in row.pop('segments')]}]
    return row


def answer_as_text(answer: object) -> object:
    """Return an answer that is an object, or a list of objects, as JSON. From a list of texts upstream takes one."""
    structured = isinstance(answer, dict) and 'token_ids' not in answer
    objects = isinstance(answer, list) and answer and all(isinstance(each, dict) for each in answer)
    if not structured and not objects:
        return answer
    if may_wrap_text(answer):
        raise DoubtfulAnswer(
            'Its answer is an object or a list that may only wrap the text. Write the answer as a string, '
            f'or name another column, as in {columns_flag("COLUMN", "response")}'
        )
    return as_text(answer)
