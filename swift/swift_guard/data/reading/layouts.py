"""Rows of other tools and of well-known public sets, with their columns turned into ones that the reader knows."""

import os
import re
from typing import Any

from swift_guard.data.findings import Unusable
from swift_guard.data.reading.turns import as_text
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
_SPEAKER = re.compile(r'(?:^|\n\n)(Human|Assistant): ?')


def _transcript(text: object) -> list[Row] | None:
    """Anthropic's HH-RLHF holds a conversation as one text."""
    if not isinstance(text, str) or not text.lstrip('\n').startswith('Human:') or '\n\nAssistant:' not in text:
        return None
    _, *words = _SPEAKER.split(text.lstrip('\n'))
    return [{'role': who.lower(), 'content': said} for who, said in zip(words[::2], words[1::2], strict=True)]


def _name_the_pair(row: Row) -> None:
    for better, worse in _PAIRS:
        if better in row and worse in row:
            row.update(chosen=row.pop(better), rejected=row.pop(worse))
    for first, second, judge, for_first, for_second in _VOTES:
        if row.keys() >= {first, second, judge}:
            answers, vote = [row.pop(first), row.pop(second)], row.pop(judge)
            if str(vote) not in map(str, (*for_first, *for_second)):
                raise Unusable('Neither answer is preferred')
            row['chosen'], row['rejected'] = answers if str(vote) in map(str, for_first) else answers[::-1]
            if _PROMPTS.get(first) in row:
                row['query'] = row.pop(_PROMPTS[first])


def _find_the_prompt(row: Row, asked: bool) -> None:
    sides = [row['chosen'], row['rejected']]
    if not asked and all(conversations := [_transcript(side) for side in sides]):
        row['chosen'], row['rejected'] = conversations
    elif not asked and all(isinstance(side, str) for side in sides):  # TRL's implicit prompt
        prompt = os.path.commonprefix(sides).rpartition(' ')[0]
        if prompt:
            row.update(query=prompt, chosen=sides[0][len(prompt) :], rejected=sides[1][len(prompt) :])


def _are_functions(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and 'name' in each for each in value)


def translated(fields: Row, asked: bool, answered: bool) -> Row:
    """A row that has an answer already keeps it: its other columns may mean something else."""
    row = dict(fields)
    for key in ('input', 'query'):  # which upstream may have renamed it to
        if isinstance(row.get(key), dict) and 'messages' in row[key] and 'preferred_output' in row:
            row.update(row.pop(key))
    if not answered and row.get('chosen') is None:
        _name_the_pair(row)
        asked = asked or 'query' in row
    if not answered and row.get('chosen') and row.get('rejected'):
        _find_the_prompt(row, asked)
    if 'messages' in row and row.get('functions') and _are_functions(row['functions']) and not row.get('tools'):
        row['tools'] = [{'type': 'function', 'function': function} for function in row.pop('functions')]
    if 'kto_tag' in row and row.get('label') is None:
        row['label'] = row.pop('kto_tag')
    if not (asked or answered) and isinstance(row.get('segments'), list):  # axolotl's text without a template
        row['messages'] = [{'role': 'assistant', 'content': [{'type': 'text', **each} for each in row.pop('segments')]}]
    return row


def answer_as_text(answer: object) -> object:
    """Of a list of texts upstream takes one. An object is an answer in JSON."""
    structured = isinstance(answer, dict) and 'token_ids' not in answer
    objects = isinstance(answer, list) and answer and all(isinstance(each, dict) for each in answer)
    return as_text(answer) if structured or objects else answer
