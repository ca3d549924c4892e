"""From a file's record to one of upstream's standard rows, by way of upstream's own preprocessors."""

import copy

from swift_guard.datasets.findings import Unusable
from swift_guard.datasets.reading import dialogues, guesses, implicit_prompts, layouts, preferences, turns
from swift_guard.datasets.reading.columns import MESSAGES, Columns, Plan, folded
from swift_guard.datasets.reading.guesses import Ambiguous, DoubtfulAnswer, columns_flag
from swift_guard.datasets.reading.turns import as_written
from swift_guard.upstream import Row

_TEXT = ('query', 'response', 'system', 'instruction', 'input', 'rejected_response', 'chosen', 'rejected')
REJECTED = {'rejected_response', 'rejected_messages'}
CHECKS = ('_check_objects', '_check_rejected_response', '_check_messages', '_cast_mm_data')
_PROMPT_COLUMNS = ('query', 'instruction', 'input', 'history', MESSAGES)


def _require_real_speakers(fields: Row, plan: Plan) -> None:
    """Raise `Ambiguous` if columns such as `user` and `bot` may describe the row, and not hold its dialogue."""
    keys = {meaning: key for key, meaning in plan.renames.items()}
    if 'query' not in keys or 'response' not in keys:
        return
    question = keys['query']
    answer = keys['response']
    others = {key: value for key, value in fields.items() if key not in plan.renames and key != 'tools'}
    rivals = [key for key in guesses.possible_prompts(others) if guesses.is_prose(others[key])]
    is_a_number = isinstance(fields[question], (int, float))
    if folded(answer) == 'assistant':  # hardly used for anything but an answer
        is_clear = not (is_a_number and rivals)
    else:
        is_clear = not (rivals or isinstance(fields[answer], bool))
    if is_clear:
        return
    raise Ambiguous(
        f'{question!r} and {answer!r} may not be a question and its answer. The columns are '
        f"{', '.join(list(fields)[:20])}. Name the question as 'query' and the answer as 'response' with --columns."
    )


def _require_a_clear_answer(fields: Row, row: Row, plan: Plan) -> None:
    """Raise if a `text` or `content` column beside the answer may be the input that the answer is about."""
    questions = [row[name] for name in _PROMPT_COLUMNS if row.get(name)]
    answer = next(key for key, meaning in plan.renames.items() if meaning == 'response')
    for key in plan.passed_over:
        text = fields[key]
        if not text or text == fields[answer]:
            continue
        if not questions:
            raise Ambiguous(
                f'{key!r} could be the question for {answer!r}, or the text to train on. '
                f'Say which, with {columns_flag(key, "query")} or {columns_flag(key, "response")}.'
            )
        said = [part.strip() for part in (*questions, row['response']) if isinstance(part, str)]
        if guesses.is_prose(text) and not all(part in text for part in said):
            raise DoubtfulAnswer(
                f'{key!r} could be the answer, or a passage that {answer!r} depends on. Add it to the question, '
                f'or leave it out with {columns_flag(answer, "response")}'
            )


class Standardiser:
    def __init__(self, columns: Columns, complain: turns.Complain) -> None:
        self._columns, self._complain = columns, complain
        self._dialogues = dialogues.Dialogues(columns, self._tidy)
        self.implicit_prompts = implicit_prompts.ImplicitPrompts()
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
                flag = columns_flag(keys[0], meaning)
                raise Ambiguous(f'{names} could each be the {meaning}. Name one, as in {flag}.')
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

    def _prepare_the_pair(self, row: Row) -> None:
        """Bring `chosen`, `rejected` and their prompt into a format that `preferences.pair` reads."""
        has_messages = row.get(MESSAGES) is not None
        if row.get('response') is not None or (has_messages and not self._ends_in_a_question(row[MESSAGES])):
            return  # the row has its answer, and these columns may mean something else
        layouts.require_answers_in_the_pair(row)
        for name in ('chosen', 'rejected', 'query'):
            if name in row:
                row[name] = dialogues.restored(row[name])
        if not row['chosen'] or not row['rejected']:
            return
        if 'instruction' not in row and not has_messages:
            implicit_prompts.read_transcripts(row)
        if any(row.get(name) for name in _PROMPT_COLUMNS):
            self.implicit_prompts.explicit += 1
        elif row.keys().isdisjoint({'query', 'instruction', MESSAGES}):
            self.implicit_prompts.find(row)

    def _with_known_columns(self, fields: Row) -> tuple[Row, Plan, str]:
        """Return the row under upstream's column names, its plan, and why it may have no answer."""
        doubt = ''
        if not layouts.KEYS.isdisjoint(fields):
            try:
                fields = self._translated(fields)
            except DoubtfulAnswer as error:
                doubt = str(error)
        row, plan, conflict = self._renamed(fields)
        if plan.by_speaker:
            _require_real_speakers(fields, plan)
        try:
            if plan.passed_over:
                _require_a_clear_answer(fields, row, plan)
            if 'chosen' in row and 'rejected' in row and not REJECTED & row.keys():
                self._prepare_the_pair(row)
        except DoubtfulAnswer as error:
            doubt = str(error)
            for name in ('response', 'chosen', 'rejected'):
                row.pop(name, None)
            # GRPO's rewards read the answer under its own name.
            row.update({key: fields[key] for key, meaning in plan.renames.items() if meaning == 'response'})
        if doubt and not any(row.get(name) for name in _PROMPT_COLUMNS):
            raise Unusable(doubt)
        return row, plan, doubt or conflict

    def _dialogue(self, row: Row, plan: Plan) -> list[Row]:
        """Take the row's columns of messages as one dialogue, which must have a question."""
        has_an_empty_question = 'query' in row
        messages = self._dialogues.take(row, plan)
        if all(message.get('role') in ('system', 'assistant') for message in messages):
            candidates = guesses.possible_prompts(row)
            if has_an_empty_question and not any(message['role'] == 'system' for message in messages):
                raise Unusable('It has no question')
            if candidates and not has_an_empty_question:
                raise Unusable(str(guesses.unnamed_prompt(candidates)).rstrip('.'))
        return messages

    def __call__(self, fields: Row) -> tuple[Row, str]:
        """Return the standard row, and why it may have no answer. Raise if the row is of no use to any command."""
        row, plan, doubt = self._with_known_columns(fields)
        if plan.layout != MESSAGES and 'history' in row:
            row['history'] = self._dialogues.read_history(row['history'])
        if plan.layout != MESSAGES and self._dialogues.has_messages(row):
            row[MESSAGES] = self._dialogue(row, plan)
            plan = plan._replace(layout=MESSAGES)
        is_pair = 'chosen' in row and 'rejected' in row and not REJECTED & row.keys()
        if plan.layout == MESSAGES:
            row = {key: value for key, value in row.items() if value is not None or key not in ('query', 'response')}
            row.update({key: self._tidy(row[key]) for key in (MESSAGES, 'rejected_messages') if key in row})
        elif row.pop(MESSAGES, None) is None and row.get('query', '') is None and 'instruction' not in row:
            raise Unusable('It has no question')
        elif row.get('response', '') is None and not is_pair:
            doubt = 'It has no answer'
        if plan.layout != MESSAGES and 'response' in row:
            try:
                row['response'] = layouts.answer_as_text(row['response'])
            except DoubtfulAnswer as error:
                doubt = str(error)  # the answer stays an object, which upstream's template refuses
        if turns.starts_with_a_turn(row.get('rejected_response')):
            row['rejected_response'] = preferences.turns(row['rejected_response'], self._standard_messages)
        row = self._columns.preprocessors[plan.layout].preprocess(row)
        if is_pair:
            row.update(self._pair(row))
        if not row[MESSAGES]:
            names = ', '.join(list(fields)[:20])
            remedy = "Name them as 'messages', or as 'query' and 'response', with --columns"
            raise Unusable(doubt or f'None of its columns ({names}) holds messages, a question or text. {remedy}')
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
