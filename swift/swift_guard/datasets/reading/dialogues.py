"""Join a row's history, prompt and completion into one dialogue, where any of them is written as messages."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from swift_guard.datasets.findings import UnusableRow
from swift_guard.datasets.reading import message_formats
from swift_guard.datasets.reading.ambiguity import columns_flag
from swift_guard.datasets.reading.columns import MESSAGES, ColumnPlan, Columns
from swift_guard.datasets.reading.message_formats import Messages
from swift_guard.upstream import Row

_QUESTION_COLUMNS = ('query', 'instruction', 'input')
_MEDIA_TAG = re.compile(r'<(image|video|audio|bbox|ref-object)>')
# The start of a list of messages that was saved as JSON text or as a Python literal.
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*["\'](role|content|from|value)["\']\s*:')


class DialogueReader:
    """Reads the `history`, `query` and `response` columns of rows that have no `messages` column."""

    def __init__(self, columns: Columns, translate_messages: Callable[[object], Messages]) -> None:
        self._columns = columns
        self._translate_messages = translate_messages

    def read_history(self, history: object) -> object:
        """Return a history as a list of messages or of pairs. Leave any other type for upstream to check."""
        if isinstance(history, str) and history.lstrip('[ \n').startswith('{'):
            history = _parse_literal(history) or history
        if not isinstance(history, list) or all(map(message_formats.is_message, history)):
            return history
        return [self._as_question_and_answer(entry) for entry in history]

    def has_messages(self, row: Row) -> bool:
        """Tell whether the row's history, prompt or completion is written as messages."""
        if message_formats.starts_with_message(row.get('history')) or _is_dialogue(row.get('query')):
            return True
        response = row.get('response')
        return message_formats.starts_with_message(response) or message_formats.are_content_parts(response)

    def pop_dialogue(self, row: Row, plan: ColumnPlan) -> Messages:
        """Remove the system prompt, history, question and answer from the row, and return them as one dialogue."""
        system_prompts = []
        if 'system' in row:
            system_prompts.append({'role': 'system', 'content': row.pop('system')})
        history = self._pop_history(row)
        question = self._pop_question(row, plan)
        completion = self._pop_completion(row)

        history_ends_with_answer = history and history[-1].get('role') == 'assistant'
        completion_starts_with_answer = completion and completion[0].get('role') == 'assistant'
        if history_ends_with_answer and completion_starts_with_answer and not question:
            raise UnusableRow('It has no question')

        dialogue: Messages = []
        for part in (history, question, completion):
            turns = without_system(part)
            has_system_prompt = len(turns) < len(part)
            if has_system_prompt and part[0] not in system_prompts:
                system_prompts.append(part[0])
            dialogue = join(dialogue, turns)
        return system_prompts + dialogue

    def _as_question_and_answer(self, entry: object) -> list[object]:
        """Return one entry of a history as [question, answer]."""
        if isinstance(entry, (list, tuple)):
            return [message_formats.number_as_text(part) for part in entry]
        if isinstance(entry, dict) and len(entry) == 2:  # such as {"user": ..., "assistant": ...}
            renames = self._columns.plan(tuple(entry)).renames
            parts = {meaning: entry[key] for key, meaning in renames.items()}
            if parts.keys() == {'query', 'response'}:
                return [message_formats.number_as_text(parts[meaning]) for meaning in ('query', 'response')]
        raise UnusableRow('Its history is neither [question, answer] pairs nor messages. Write it as one of these')

    def _preprocess_with_upstream(self, plan: ColumnPlan, columns: Row) -> Messages:
        """Return the messages that upstream's preprocessor makes of these columns."""
        return self._columns.preprocessors[plan.row_format].preprocess(columns)[MESSAGES]

    def _pop_history(self, row: Row) -> Messages:
        history = row.pop('history', None)
        if not history:
            return []
        if message_formats.starts_with_message(history):
            return self._translate_messages(history)
        return self._preprocess_with_upstream(self._columns.plan(('query',)), {'history': history})

    def _pop_question(self, row: Row, plan: ColumnPlan) -> Messages:
        columns = {name: row.pop(name) for name in _QUESTION_COLUMNS if name in row}
        if not _is_dialogue(columns.get('query')):
            return self._preprocess_with_upstream(plan, columns)
        if not columns['query']:
            return []
        return self._translate_messages(columns['query'])

    def _pop_completion(self, row: Row) -> Messages:
        """Remove the row's answer, which may be a text, content parts, a message or a list of messages."""
        answer = row.pop('response', None)
        if not answer:
            return []
        if isinstance(answer, list) and not all(isinstance(item, dict) for item in answer):
            raise UnusableRow('Its answer is a list, but not of messages. Write the answer as a string')
        if not message_formats.starts_with_message(answer):
            return self._translate_messages([{'role': 'assistant', 'content': answer}])
        if not isinstance(answer, list):
            answer = [answer]
        return cut_after_last_answer(self._translate_messages(answer))


def parse_messages_saved_as_text(value: object) -> object:
    """Return the messages of a list that was saved as text, as in a CSV cell. Return any other value unchanged."""
    if not isinstance(value, str) or not _MESSAGES_AS_TEXT.match(value):
        return value
    parsed = _parse_literal(value)
    # A text with several roles can parse as a single message, and all other messages would then be lost.
    lost_messages = isinstance(parsed, list) and len(parsed) == 1 and value.count("'role':") > 1
    if parsed is None or lost_messages:
        raise UnusableRow('It holds a list of messages as text that cannot be parsed. Save the data as JSONL')
    if isinstance(parsed, list) and all(map(message_formats.is_message, parsed)):
        return parsed
    return value


def without_system(messages: Messages) -> Messages:
    """Return the messages that follow the system prompt."""
    if messages and messages[0].get('role') == 'system':
        return messages[1:]
    return messages


def join(earlier: Messages, later: Messages) -> Messages:
    """Join two parts of a dialogue, neither with a system prompt. Turns that `later` repeats are kept once."""
    if not earlier or not later or later[0].get('role') != 'user':
        return earlier + later
    if later[: len(earlier)] == earlier:  # `later` repeats all of `earlier`
        return later
    if earlier[-1].get('role') != 'user':
        return earlier + later

    # `earlier` ends with a question and `later` starts with one. They must be the same question.
    if earlier[-1] == later[0]:
        return earlier + later[1:]
    if len(earlier) == 1 and _includes_question(later, earlier[0]):
        return later
    raise UnusableRow(
        'Two of its columns ask different questions for the same answer. '
        f'To ignore a column, rename it, as in {columns_flag("prompt", "unused")}'
    )


def cut_after_last_answer(completion: Messages) -> Messages:
    """Drop the turns after the last answer, unless they have media.

    With such turns, `--loss_scale last_round` would supervise nothing.
    """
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


def _parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal. Return None if the text is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return None


def _includes_question(messages: Messages, question: Row) -> bool:
    """Tell whether one of the user's messages contains the entire text of the question."""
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


def _is_dialogue(prompt: object) -> bool:
    """Tell whether a prompt is a list of turns. A list of content parts or of token ids is a single question."""
    if not isinstance(prompt, list) or message_formats.are_content_parts(prompt):
        return False
    return all(isinstance(item, dict) for item in prompt)
