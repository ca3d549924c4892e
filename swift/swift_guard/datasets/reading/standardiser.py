"""Turn one record of a file into one of upstream's standard rows.

The record is first brought into a format that upstream understands. Upstream's own preprocessors and checks then finish
it, so a record that unpatched ms-swift reads correctly gives the same row.

A record can fail in three ways:

    UnusableRow        The row is dropped and listed.
    AmbiguousAnswer    The row is kept without an answer. `standardise` returns the reason beside the row.
    AmbiguousFile      The job stops, because the other rows of the file are probably misread too.
"""

import copy
from typing import NamedTuple

from swift_guard.datasets.findings import UnusableRow
from swift_guard.datasets.reading import (
    ambiguity,
    dialogues,
    implicit_prompts,
    message_formats,
    preferences,
    row_formats,
)
from swift_guard.datasets.reading.ambiguity import AmbiguousAnswer, AmbiguousFile, columns_flag
from swift_guard.datasets.reading.columns import MESSAGES, ColumnPlan, Columns, normalise_name
from swift_guard.datasets.reading.message_formats import Messages, ReportLeftOut
from swift_guard.upstream import Row

# Upstream's columns for the rejected side of a preference pair.
REJECTED_COLUMNS = {'rejected_response', 'rejected_messages'}
# The methods that upstream's `RowPreprocessor` runs on each preprocessed row.
UPSTREAM_CHECKS = ('_check_objects', '_check_rejected_response', '_check_messages', '_cast_mm_data')

# A number in one of these columns is text that looks like a number.
_TEXT_COLUMNS = ('query', 'response', 'system', 'instruction', 'input', 'rejected_response', 'chosen', 'rejected')
_PROMPT_COLUMNS = ('query', 'instruction', 'input', 'history', MESSAGES)
# A null in one of these columns is kept, so that the row can be reported as having no question or no answer.
_REQUIRED_COLUMNS = ('query', 'response', 'rejected_response', 'chosen', 'rejected', MESSAGES)


class StandardRow(NamedTuple):
    row: Row
    no_answer_reason: str  # empty if the row has an answer, or is not expected to have one


class _RenamedRow(NamedTuple):
    """A record under upstream's column names, whose values are not translated yet."""

    row: Row
    plan: ColumnPlan
    no_answer_reason: str


class Standardiser:
    """Standardises the records of one file. `report_left_out` is told about each part that is left out of training."""

    def __init__(self, columns: Columns, report_left_out: ReportLeftOut) -> None:
        self._columns = columns
        self._report_left_out = report_left_out
        self._dialogue_reader = dialogues.DialogueReader(columns, self._translate_messages)
        self.implicit_prompts = implicit_prompts.ImplicitPrompts()

        self._messages_preprocessor = columns.preprocessors[MESSAGES]
        self._upstream_checks = [getattr(self._messages_preprocessor, name) for name in UPSTREAM_CHECKS]
        if hasattr(self._messages_preprocessor, '_normalize_tools'):  # from ms-swift 4.6.0 on
            self._upstream_checks.append(self._messages_preprocessor._normalize_tools)

    def standardise(self, fields: Row) -> StandardRow:
        """Return the standard row for a record. Raise if no training method can use the row."""
        # Step 1: give the columns upstream's names.
        row, plan, no_answer_reason = self._identify_columns(fields)
        row_format = plan.row_format

        # Step 2: if a history, a prompt or a completion is written as messages, join them all into `messages`.
        if row_format != MESSAGES:
            if 'history' in row:
                row['history'] = self._dialogue_reader.read_history(row['history'])
            if self._dialogue_reader.has_messages(row):
                row[MESSAGES] = self._pop_dialogue(row, plan)
                row_format = MESSAGES

        # Step 3: translate the values.
        is_pair = _is_unconverted_pair(row)
        if row_format == MESSAGES:
            self._translate_message_columns(row)
        else:
            no_answer_reason = _translate_text_columns(row, is_pair) or no_answer_reason
        if message_formats.starts_with_message(row.get('rejected_response')):
            rejected = row['rejected_response']
            row['rejected_response'] = preferences.answer_as_messages(rejected, self._standardise_messages)

        # Step 4: let upstream build the messages. Then add the two sides of a preference pair.
        row = self._columns.preprocessors[row_format].preprocess(row)
        if is_pair:
            row.update(self._build_pair(row))

        # Step 5: check the result.
        _require_content(row, fields, no_answer_reason)
        for check in self._upstream_checks:
            check(row)
        return StandardRow(row, no_answer_reason)

    def _identify_columns(self, fields: Row) -> _RenamedRow:
        """Give the record's columns upstream's names, and remove an answer that is ambiguous."""
        no_answer_reason = ''
        if not row_formats.SPECIAL_KEYS.isdisjoint(fields):
            try:
                fields = self._translate_other_formats(fields)
            except AmbiguousAnswer as error:
                no_answer_reason = str(error)

        row, plan, answer_conflict = self._rename_columns(fields)
        if plan.named_by_speaker:
            _require_real_speakers(fields, plan)
        try:
            if plan.rival_answers:
                _require_a_clear_answer(fields, row, plan)
            if _is_unconverted_pair(row):
                self._find_prompt_of_pair(row)
        except AmbiguousAnswer as error:
            no_answer_reason = str(error)
            _remove_answer(row, fields, plan)

        if no_answer_reason and not _has_prompt(row):
            raise UnusableRow(no_answer_reason)
        return _RenamedRow(row, plan, no_answer_reason or answer_conflict)

    def _plan_for_filled_columns(self, fields: Row) -> ColumnPlan:
        """Return the `ColumnPlan` for the columns that are not null.

        Nulls are left out because each row of an exported table also has the columns of the other rows' formats.
        """
        return self._columns.plan(tuple(key for key, value in fields.items() if value is not None))

    def _translate_other_formats(self, fields: Row) -> Row:
        """Translate other tools' columns, depending on whether the record already has a question or an answer."""
        plan = self._plan_for_filled_columns(fields)
        meanings = {*plan.renames.values(), *plan.conflicts}
        has_question = not meanings.isdisjoint({'query', 'instruction', MESSAGES})

        has_answer = 'response' in meanings
        messages_keys = _keys_with_meaning(plan, MESSAGES)
        if messages_keys and not has_answer:
            has_answer = not self._ends_with_question(fields[messages_keys[0]])
        return row_formats.translate_columns(fields, has_question=has_question, has_answer=has_answer)

    def _rename_columns(self, fields: Row) -> _RenamedRow:
        """Return a copy of the record under upstream's column names."""
        plan = self._plan_for_filled_columns(fields)
        renames = dict(plan.renames)
        no_answer_reason = ''
        for meaning, keys in plan.conflicts.items():
            names = ' and '.join(map(repr, keys))
            if meaning == 'response':  # both columns stay, because GRPO's rewards read such columns themselves
                no_answer_reason = f'{names} could each be the answer, so neither is used. Name one with --columns'
                continue
            # The conflict is harmless if the columns that are not empty all hold the same value.
            filled_keys = [key for key in keys if fields[key] != ''] or keys
            if not all(fields[key] == fields[filled_keys[0]] for key in filled_keys):
                flag = columns_flag(keys[0], meaning)
                raise AmbiguousFile(f'{names} could each be the {meaning}. Say which one to use, as in {flag}.')
            renames[filled_keys[0]] = meaning

        row = {key: value for key, value in fields.items() if key not in renames and value is not None}
        for key, meaning in renames.items():
            row[meaning] = fields[key]
        if 'solution' in fields:  # upstream keeps it for rewards, even when it is also the answer
            row['solution'] = fields['solution']
        for name in _TEXT_COLUMNS:
            if name in row:
                row[name] = message_formats.number_as_text(row[name])
        if None in fields.values():
            self._add_null_columns(row, fields)
        return _RenamedRow(row, plan, no_answer_reason)

    def _add_null_columns(self, row: Row, fields: Row) -> None:
        """Copy null columns from `fields` to `row`: those in _REQUIRED_COLUMNS, and those with an unknown name.

        A value that `row` already has is kept.
        """
        renames_with_nulls = self._columns.plan(tuple(fields)).renames
        for key, value in fields.items():
            if value is not None:
                continue
            if renames_with_nulls.get(key) in _REQUIRED_COLUMNS:
                row.setdefault(renames_with_nulls[key], None)
            elif not self._columns.is_known(key):
                row.setdefault(key, None)

    def _find_prompt_of_pair(self, row: Row) -> None:
        """Bring `chosen`, `rejected` and their prompt into a format that `preferences.build_pair` reads."""
        has_messages = row.get(MESSAGES) is not None
        if row.get('response') is not None or (has_messages and not self._ends_with_question(row[MESSAGES])):
            return  # the row has its answer, and these columns may mean something else
        row_formats.require_answers_in_the_pair(row)
        for name in ('chosen', 'rejected', 'query'):
            if name in row:
                row[name] = dialogues.parse_messages_saved_as_text(row[name])
        if not row['chosen'] or not row['rejected']:
            return  # `_build_pair` reports this

        if 'instruction' not in row and not has_messages:
            implicit_prompts.read_transcripts(row)
        if _has_prompt(row):
            self.implicit_prompts.pairs_with_prompt_column += 1
        elif row.keys().isdisjoint({'query', 'instruction', MESSAGES}):  # not even an empty prompt column
            self.implicit_prompts.split_off_prompt(row)

    def _pop_dialogue(self, row: Row, plan: ColumnPlan) -> Messages:
        """Remove the row's history, prompt and completion, and return them as one dialogue."""
        has_query_column = 'query' in row
        messages = self._dialogue_reader.pop_dialogue(row, plan)
        roles = [message.get('role') for message in messages]
        if any(role not in ('system', 'assistant') for role in roles):
            return messages

        # Nobody asks anything. That is valid as text to train on, unless the question seems to be lost.
        if has_query_column:
            if not any(message['role'] == 'system' for message in messages):
                raise UnusableRow('It has no question')
            return messages
        candidates = ambiguity.possible_prompts(row)
        if candidates:
            raise UnusableRow(ambiguity.unknown_prompt_message(candidates).rstrip('.'))
        return messages

    def _translate_message_columns(self, row: Row) -> None:
        """Translate the dialogues of a row in the `messages` format, and remove the null columns of other formats."""
        for name in ('query', 'response'):
            if name in row and row[name] is None:
                del row[name]
        for name in (MESSAGES, 'rejected_messages'):
            if name in row:
                row[name] = self._translate_messages(row[name])

    def _translate_messages(self, messages: object) -> Messages:
        """Translate a dialogue's messages from other tools' formats into upstream's."""
        messages = self._messages_preprocessor.repair_messages(messages)
        if not messages or not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
            raise UnusableRow('Its conversation is not a list of messages')

        translated: Messages = []
        for message in messages:
            translated += message_formats.translate_message(message, self._report_left_out)
        # Upstream allows one system prompt. A `developer` message after the system prompt has become a second one.
        while len(translated) > 1 and translated[0].get('role') == translated[1].get('role') == 'system':
            translated[0]['content'] += '\n\n' + translated.pop(1)['content']
        return translated

    def _ends_with_question(self, messages: object) -> bool:
        """Tell whether the user has the last turn of a dialogue that is not translated yet."""
        return self._translate_messages(copy.deepcopy(messages))[-1].get('role') == 'user'

    def _standardise_messages(self, messages: object) -> Messages:
        """Translate a list of messages, and pass it through upstream's preprocessor and its check."""
        row = self._messages_preprocessor.preprocess({'messages': self._translate_messages(messages)})
        self._messages_preprocessor._check_messages(row)
        return row['messages']

    def _build_pair(self, row: Row) -> Row:
        """Return the columns that make the row a preference pair.

        In a row that has an answer of its own, `chosen` and `rejected` may mean something else. If they form no pair,
        such a row stays as it is.
        """
        messages = row[MESSAGES]
        has_own_answer = bool(messages) and messages[-1]['role'] == 'assistant'
        try:
            for side in ('chosen', 'rejected'):
                if row[side] in (None, '', []):
                    raise UnusableRow(f'It has no {side} answer')
            return preferences.build_pair(messages, row['chosen'], row['rejected'], self._standardise_messages)
        except Exception:
            if has_own_answer:
                return {}
            raise


def _is_unconverted_pair(row: Row) -> bool:
    """Tell whether the row has `chosen` and `rejected`, and none of upstream's own columns for a rejected side."""
    return 'chosen' in row and 'rejected' in row and REJECTED_COLUMNS.isdisjoint(row)


def _has_prompt(row: Row) -> bool:
    return any(row.get(name) for name in _PROMPT_COLUMNS)


def _keys_with_meaning(plan: ColumnPlan, meaning: str) -> list[str]:
    """Return the record's keys that the plan renames to `meaning`."""
    return [key for key, its_meaning in plan.renames.items() if its_meaning == meaning]


def _remove_answer(row: Row, fields: Row, plan: ColumnPlan) -> None:
    """Take an ambiguous answer out of training. Restore the column's old name, which GRPO's rewards read."""
    for name in ('response', 'chosen', 'rejected'):
        row.pop(name, None)
    for key in _keys_with_meaning(plan, 'response'):
        row[key] = fields[key]


def _translate_text_columns(row: Row, is_pair: bool) -> str:
    """Prepare a row in the `query` and `response` format, or in Alpaca's. Return why it has no answer, or ''."""
    messages = row.pop(MESSAGES, None)
    has_null_query = 'query' in row and row['query'] is None
    if messages is None and has_null_query and 'instruction' not in row:
        raise UnusableRow('It has no question')

    if 'response' not in row:
        return ''
    if row['response'] is None and not is_pair:
        return 'It has no answer'
    try:
        row['response'] = row_formats.answer_as_text(row['response'])
    except AmbiguousAnswer as error:
        return str(error)  # the answer stays an object, which upstream's template refuses
    return ''


def _require_content(row: Row, fields: Row, no_answer_reason: str) -> None:
    """Raise `UnusableRow` if the preprocessed row has no messages, or lacks the content of one."""
    if not row[MESSAGES]:
        if no_answer_reason:
            raise UnusableRow(no_answer_reason)
        raise UnusableRow(
            f'None of its columns ({ambiguity.list_columns(fields)}) holds messages, a question or text. '
            "Name them as 'messages', or as 'query' and 'response', with --columns"
        )
    if 'rejected_response' in row and row['rejected_response'] is None:
        raise UnusableRow('It has no rejected answer')
    if any(message.get('content') is None for message in row[MESSAGES]):
        raise UnusableRow('A message has no content')


def _require_real_speakers(fields: Row, plan: ColumnPlan) -> None:
    """Raise `AmbiguousFile` if columns such as `user` and `bot` may describe the row, and not hold its dialogue."""
    key_of_meaning = {meaning: key for key, meaning in plan.renames.items()}
    if 'query' not in key_of_meaning or 'response' not in key_of_meaning:
        return
    question_key = key_of_meaning['query']
    answer_key = key_of_meaning['response']
    other_columns = {key: value for key, value in fields.items() if key not in plan.renames and key != 'tools'}
    has_other_text = any(ambiguity.is_prose(other_columns[key]) for key in ambiguity.possible_prompts(other_columns))

    if normalise_name(answer_key) == 'assistant':
        # This name is hardly used for anything but an answer. But a number under `user` may be the user's id.
        is_ambiguous = has_other_text and isinstance(fields[question_key], (int, float))
    else:
        # A column such as `bot` may be a flag, or may hold one of several texts that are compared.
        is_ambiguous = has_other_text or isinstance(fields[answer_key], bool)
    if is_ambiguous:
        raise AmbiguousFile(
            f'{question_key!r} and {answer_key!r} may not be a question and its answer. The columns are '
            f"{ambiguity.list_columns(fields)}. Name the question as 'query' and the answer as 'response' with "
            '--columns.'
        )


def _require_a_clear_answer(fields: Row, row: Row, plan: ColumnPlan) -> None:
    """Raise if a `text` or `content` column beside the answer may be the input that the answer is about."""
    questions = [row[name] for name in _PROMPT_COLUMNS if row.get(name)]
    answer_key = _keys_with_meaning(plan, 'response')[0]
    for key in plan.rival_answers:
        text = fields[key]
        if not text or text == fields[answer_key]:
            continue
        if not questions:
            raise AmbiguousFile(
                f'{key!r} could be the question for {answer_key!r}, or the text to train on. '
                f'If it is the question, pass {columns_flag(key, "query")}. '
                f'If it is the text to train on, pass {columns_flag(key, "response")}.'
            )
        # A text that contains both the question and the answer is only the same dialogue again.
        dialogue_texts = [part.strip() for part in (*questions, row['response']) if isinstance(part, str)]
        if ambiguity.is_prose(text) and not all(part in text for part in dialogue_texts):
            raise AmbiguousAnswer(
                f'{key!r} could be the answer, or a passage that {answer_key!r} depends on. Add it to the question, '
                f'or leave it out with {columns_flag(answer_key, "response")}'
            )
