"""Rows with `chosen` and `rejected`, which stock discards, as upstream's messages and rejected answer."""

from collections.abc import Callable

from swift_guard.datasets.findings import Unusable
from swift_guard.datasets.reading import dialogues
from swift_guard.datasets.reading.turns import are_parts, starts_with_a_turn
from swift_guard.upstream import Row

Messages = list[Row]


def turns(answer: object, standardise: Callable[[object], Messages]) -> Messages:
    if (isinstance(answer, list) and not are_parts(answer)) or starts_with_a_turn(answer):
        return standardise(answer if isinstance(answer, list) else [answer])
    return standardise([{'role': 'assistant', 'content': answer}])


def _last_question(messages: Messages) -> int:
    return max((index for index, message in enumerate(messages) if message['role'] == 'user'), default=-1)


def _whole(context: Messages, said: Messages) -> Messages:
    """Join an answer's turns to the row's prompt. A system prompt among the turns replaces the row's."""
    source = said if said[0]['role'] == 'system' else context
    system = [message for message in source[:1] if message['role'] == 'system']
    return system + dialogues.continued(dialogues.without_system(context), dialogues.without_system(said))


def pair(context: Messages, chosen: object, rejected: object, standardise: Callable[[object], Messages]) -> Row:
    """`context` is the rest of the row. If that has an answer already, the row is also good for SFT, and keeps it."""
    answered = bool(context) and context[-1]['role'] == 'assistant'
    question = context[: _last_question(context) + 1] if answered else context
    good, bad = (_whole(question, turns(answer, standardise)) for answer in (chosen, rejected))
    if good[-1]['role'] == bad[-1]['role'] == 'user':
        good = dialogues.up_to_the_last_answer(good)
        bad = dialogues.up_to_the_last_answer(bad)
    if answered and (good != context or good == bad):
        return {'messages': context}
    if good == bad:
        raise Unusable('The chosen and the rejected answer are the same')
    if (asked := _last_question(good) + 1) == 0:
        raise Unusable('It has no prompt')
    if good[:asked] != bad[:asked] or _last_question(bad) >= asked:
        return {'messages': good, 'rejected_messages': bad}
    plain = bad[asked:] == [{'role': 'assistant', 'content': str(bad[-1]['content'])}]
    return {'messages': good, 'rejected_response': bad[-1]['content'] if plain else bad[asked:]}
