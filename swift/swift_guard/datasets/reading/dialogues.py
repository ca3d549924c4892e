"""Join a row's history, prompt and completion into one dialogue, where any of them is written as messages."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from swift_guard.datasets.findings import Unusable
from swift_guard.datasets.reading import turns
from swift_guard.datasets.reading.columns import MESSAGES, Columns, Plan
from swift_guard.datasets.reading.guesses import columns_flag
from swift_guard.upstream import Row

Messages = list[Row]

_QUESTION_COLUMNS = ('query', 'instruction', 'input')
_MEDIA_TAG = re.compile(r'<(image|video|audio|bbox|ref-object)>')
_SAVED_MESSAGES = re.compile(r'\s*\[\s*\{\s*["\'](role|content|from|value)["\']\s*:')


def _parsed(text: str) -> Any:
    """Parse JSON or a Python literal. Return None if the text is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return None


def restored(value: object) -> object:
    """Return the messages of a list that was saved as text, as in a CSV cell. Return any other value unchanged."""
    if not isinstance(value, str) or not _SAVED_MESSAGES.match(value):
        return value
    parsed = _parsed(value)
    if parsed is None or (isinstance(parsed, list) and len(parsed) == 1 and value.count("'role':") > 1):
        raise Unusable('It holds a list of messages as text that cannot be parsed. Save the data as JSONL')
    if isinstance(parsed, list) and all(map(turns.is_message, parsed)):
        return parsed
    return value


def without_system(messages: Messages) -> Messages:
    """Return the messages that follow the system prompt."""
    if messages and messages[0].get('role') == 'system':
        return messages[1:]
    return messages


def _includes_the_question(messages: Messages, question: Row) -> bool:
    """Tell whether one of the user's messages contains the whole text of the question."""
    if not isinstance(question.get('content'), str):
        return False
    text = question['content'].strip()
    for message in messages:
        if message.get('role') != 'user':
            continue
        content = message['content']
        if isinstance(content, list):
            content = ''.join(part.get('text', '') for part in content)
        if isinstance(content, str) and text in content:
            return True
    return False


def continued(earlier: Messages, later: Messages) -> Messages:
    """Join two parts of a dialogue, neither with a system prompt. Turns that `later` repeats are kept once."""
    if not earlier or not later or later[0].get('role') != 'user':
        return earlier + later
    if later[: len(earlier)] == earlier:
        return later
    if earlier[-1].get('role') != 'user':
        return earlier + later
    if earlier[-1] == later[0]:
        return earlier + later[1:]
    if len(earlier) == 1 and _includes_the_question(later, earlier[0]):
        return later
    raise Unusable(
        'Two of its columns ask different questions for the same answer. '
        f'To ignore a column, rename it, as in {columns_flag("prompt", "unused")}'
    )


def up_to_the_last_answer(completion: Messages) -> Messages:
    """Drop the turns after the last answer. With them, `--loss_scale last_round` would supervise nothing."""
    answers = [index for index, turn in enumerate(completion) if turn.get('role') in ('assistant', 'tool_call')]
    if not answers:
        return completion
    end = answers[-1] + 1
    for turn in completion[end:]:
        content = turn.get('content')
        has_media = isinstance(content, list) or _MEDIA_TAG.search(str(content))
        if has_media:  # upstream would attach the row's leftover media to the first question
            return completion
    return completion[:end]


def _is_a_list_of_turns(value: object) -> bool:
    """Tell whether a prompt is a dialogue. A list of content parts or of token ids is a single question."""
    if not isinstance(value, list) or turns.are_parts(value):
        return False
    return all(isinstance(item, dict) for item in value)


class Dialogues:
    """Reads the `history`, `query` and `response` columns of rows that have no `messages` column."""

    def __init__(self, columns: Columns, tidy: Callable[[object], Messages]) -> None:
        self._columns = columns
        self._tidy = tidy

    def _as_a_pair(self, entry: object) -> list[object]:
        """Return one entry of a history as [question, answer]."""
        if isinstance(entry, (list, tuple)):
            return [turns.as_written(part) for part in entry]
        if isinstance(entry, dict) and len(entry) == 2:
            renames = self._columns.plan(tuple(entry)).renames
            parts = {meaning: entry[key] for key, meaning in renames.items()}
            if parts.keys() == {'query', 'response'}:
                return [turns.as_written(parts['query']), turns.as_written(parts['response'])]
        raise Unusable('Its history is neither [question, answer] pairs nor messages. Write it as one of these')

    def read_history(self, history: object) -> object:
        """Return a history as a list of messages or of pairs. Leave any other type for upstream to judge."""
        if isinstance(history, str) and history.lstrip('[ \n').startswith('{'):
            history = _parsed(history) or history
        if not isinstance(history, list) or all(map(turns.is_message, history)):
            return history
        return [self._as_a_pair(entry) for entry in history]

    def has_messages(self, row: Row) -> bool:
        """Tell whether the row's history, prompt or completion is written as messages."""
        if turns.starts_with_a_turn(row.get('history')) or _is_a_list_of_turns(row.get('query')):
            return True
        return turns.starts_with_a_turn(row.get('response')) or turns.are_parts(row.get('response'))

    def _from_upstream(self, plan: Plan, columns: Row) -> Messages:
        return self._columns.preprocessors[plan.layout].preprocess(columns)[MESSAGES]

    def _take_history(self, row: Row) -> Messages:
        history = row.pop('history', None)
        if not history:
            return []
        if turns.starts_with_a_turn(history):
            return self._tidy(history)
        return self._from_upstream(self._columns.plan(('query',)), {'history': history})

    def _take_question(self, row: Row, plan: Plan) -> Messages:
        columns = {name: row.pop(name) for name in _QUESTION_COLUMNS if name in row}
        if _is_a_list_of_turns(columns.get('query')):
            return self._tidy(columns['query']) if columns['query'] else []
        return self._from_upstream(plan, columns)

    def _take_completion(self, row: Row) -> Messages:
        answer = row.pop('response', None)
        if not answer:
            return []
        if isinstance(answer, list) and not all(isinstance(item, dict) for item in answer):
            raise Unusable('Its answer is a list, but not of messages. Write the answer as a string')
        if not turns.starts_with_a_turn(answer):
            return self._tidy([{'role': 'assistant', 'content': answer}])
        if not isinstance(answer, list):
            answer = [answer]
        return up_to_the_last_answer(self._tidy(answer))

    def take(self, row: Row, plan: Plan) -> Messages:
        """Remove the system prompt, history, question and answer from the row, and return them as one dialogue."""
        system_prompts = []
        if 'system' in row:
            system_prompts.append({'role': 'system', 'content': row.pop('system')})
        history = self._take_history(row)
        question = self._take_question(row, plan)
        completion = self._take_completion(row)

        answers_at_once = completion and completion[0].get('role') == 'assistant'
        if history and history[-1].get('role') == 'assistant' and not question and answers_at_once:
            raise Unusable('It has no question')

        dialogue: Messages = []
        for part in (history, question, completion):
            spoken = without_system(part)
            if len(spoken) < len(part) and part[0] not in system_prompts:
                system_prompts.append(part[0])
            dialogue = continued(dialogue, spoken)
        return system_prompts + dialogue
