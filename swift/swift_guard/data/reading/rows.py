"""From a file's record to one of upstream's standard rows, by way of upstream's own preprocessors."""

import copy
import json

from swift_guard.data.findings import Unusable
from swift_guard.data.reading import layouts, preferences, turns
from swift_guard.data.reading.columns import MESSAGES, Columns, Plan
from swift_guard.data.reading.turns import as_written
from swift_guard.upstream import Row

_TEXT = ('query', 'response', 'system', 'instruction', 'input', 'rejected_response', 'chosen', 'rejected')
REJECTED = {'rejected_response', 'rejected_messages'}
CHECKS = ('_check_objects', '_check_rejected_response', '_check_messages', '_cast_mm_data')


class Ambiguous(Exception):
    """Not a fault of one row, so reading stops."""


def _is_a_turn(value: object) -> bool:
    """Or a list of them."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ('role' in first or first.keys() >= {'from', 'value'})


class Standardiser:
    def __init__(self, columns: Columns, complain: turns.Complain) -> None:
        self._columns, self._complain = columns, complain
        self._messages = columns.preprocessors[MESSAGES]
        self._checks = [getattr(self._messages, name) for name in CHECKS]
        if hasattr(self._messages, '_normalize_tools'):  # from ms-swift 4.6.0 on
            self._checks.append(self._messages._normalize_tools)

    def _tidy(self, messages: object) -> list[Row]:
        messages = self._messages.repair_messages(messages)
        if not messages or not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
            raise Unusable('Its conversation is not a list of messages')
        tidy = [turn for message in messages for turn in turns.translated(message, self._complain)]
        while len(tidy) > 1 and tidy[0].get('role') == tidy[1].get('role') == 'system':  # and a developer message
            tidy[0]['content'] += '\n\n' + tidy.pop(1)['content']
        return tidy

    def _translated(self, fields: Row) -> Row:
        plan = self._columns.plan(tuple(key for key, value in fields.items() if value is not None))
        said = {*plan.renames.values(), *plan.conflicts}
        messages = next((fields[key] for key, meaning in plan.renames.items() if meaning == MESSAGES), None)
        answered = 'response' in said or (messages is not None and not self._ends_in_a_question(messages))
        return layouts.translated(fields, not said.isdisjoint({'query', 'instruction', MESSAGES}), answered)

    def _ends_in_a_question(self, messages: object) -> bool:
        return self._tidy(copy.deepcopy(messages))[-1].get('role') == 'user'

    def _standard_messages(self, messages: object) -> list[Row]:
        row = self._messages.preprocess({'messages': self._tidy(messages)})
        self._messages._check_messages(row)
        return row['messages']

    def _renamed(self, fields: Row) -> tuple[Row, Plan, str]:
        """Exported tables have every format's columns in every row, so empty ones count only if nothing else does."""
        plan = self._columns.plan(tuple(key for key, value in fields.items() if value is not None))
        renames, doubt = dict(plan.renames), ''
        for meaning, keys in plan.conflicts.items():
            names = ' and '.join(map(repr, keys))
            filled = [key for key in keys if fields[key] != ''] or keys
            if all(fields[key] == fields[filled[0]] for key in filled) and meaning != 'response':
                renames[filled[0]] = meaning
            elif meaning == 'response':  # GRPO's rewards read such columns themselves
                doubt = f'{names} could each be the answer, so neither is used. Name one with --columns'
            else:
                mapping = json.dumps({keys[0]: meaning}, ensure_ascii=False)
                raise Ambiguous(f"{names} could each be the {meaning}. Name one, as in --columns '{mapping}'.")
        row = {key: value for key, value in fields.items() if key not in renames and value is not None}
        row.update({meaning: fields[key] for key, meaning in renames.items()})
        if 'solution' in fields:  # upstream keeps it for rewards, even when it is also the answer
            row['solution'] = fields['solution']
        for key in _TEXT:
            if key in row:
                row[key] = as_written(row[key])
        if None in fields.values():
            whole = self._columns.plan(tuple(fields)).renames
            for key in (key for key, value in fields.items() if value is None):
                if whole.get(key) in ('query', 'response', 'rejected_response', 'chosen', 'rejected', MESSAGES):
                    row.setdefault(whole[key], None)
                elif not self._columns.is_known(key):
                    row.setdefault(key, None)
        return row, plan, doubt

    def __call__(self, fields: Row) -> tuple[Row, str]:
        """The row, and why it may have no answer. Raises if it is of no use to any command."""
        row, plan, doubt = self._renamed(fields if layouts.KEYS.isdisjoint(fields) else self._translated(fields))
        if plan.layout != MESSAGES and _is_a_turn(row.get('response')) and isinstance(row.get('query'), str):
            row['query'] = [{'role': 'user', 'content': row['query']}]
        if plan.layout != MESSAGES and isinstance(row.get('query'), list):  # a conversational prompt
            system = [{'role': 'system', 'content': row.pop('system')}] if 'system' in row else []
            answer = row.pop('response', None)
            if not isinstance(answer, list):
                answer = [answer if _is_a_turn(answer) else {'role': 'assistant', 'content': answer}] if answer else []
            row[MESSAGES], plan = system + row.pop('query') + answer, plan._replace(layout=MESSAGES)
        is_pair = 'chosen' in row and 'rejected' in row and not REJECTED & row.keys()
        if plan.layout == MESSAGES:
            row = {key: value for key, value in row.items() if value is not None or key not in ('query', 'response')}
            row.update({key: self._tidy(row[key]) for key in (MESSAGES, 'rejected_messages') if key in row})
        elif row.pop(MESSAGES, None) is None and row.get('query', '') is None and 'instruction' not in row:
            raise Unusable('It has no question')
        elif row.get('response', '') is None and not is_pair:
            doubt = 'It has no answer'
        if 'response' in row:
            row['response'] = layouts.answer_as_text(row['response'])
        if _is_a_turn(row.get('rejected_response')):
            row['rejected_response'] = preferences.turns(row['rejected_response'], self._standard_messages)
        if isinstance(row.get('history'), list):
            row['history'] = [[as_written(part) for part in turn] for turn in row['history']]
        row = self._columns.preprocessors[plan.layout].preprocess(row)
        if is_pair:
            row.update(self._pair(row))
        if not row[MESSAGES]:
            raise Unusable(f'None of its columns ({", ".join(list(fields)[:20])}) holds messages, a question or text')
        if row.get('rejected_response', '') is None:
            raise Unusable('It has no rejected answer')
        if any(message.get('content') is None for message in row[MESSAGES]):
            raise Unusable('A message has no content')
        for check in self._checks:
            check(row)
        return row, doubt

    def _pair(self, row: Row) -> Row:
        answered = any(message['role'] == 'assistant' for message in row[MESSAGES][-1:])
        if missing := [name for name in ('chosen', 'rejected') if row[name] in (None, '', [])]:
            if answered:
                return {}
            raise Unusable(f'It has no {missing[0]} answer')
        try:
            return preferences.pair(row[MESSAGES], row['chosen'], row['rejected'], self._standard_messages)
        except Exception:
            if answered:  # the columns mean something else
                return {}
            raise
