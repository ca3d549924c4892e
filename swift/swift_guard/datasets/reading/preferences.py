"""Turn a row's `chosen` and `rejected` into upstream's preference pair. Unpatched ms-swift discards these columns.

In upstream's format, `messages` is the dialogue with the chosen answer. The other side is `rejected_response` if only
the last answer differs, and otherwise `rejected_messages`, which is a complete dialogue.
"""

from collections.abc import Callable

from swift_guard.datasets.findings import UnusableRow
from swift_guard.datasets.reading import dialogues
from swift_guard.datasets.reading.message_formats import Messages, are_content_parts, starts_with_message
from swift_guard.upstream import Row

StandardiseMessages = Callable[[object], Messages]


def build_pair(context: Messages, chosen: object, rejected: object, standardise: StandardiseMessages) -> Row:
    """Return the columns of upstream's preference pair. `context` holds the messages of the row's other columns.

    If `context` ends with an answer, the row is also usable for SFT and keeps that answer. The row then becomes a pair
    only if that answer is the chosen one.
    """
    has_own_answer = bool(context) and context[-1]['role'] == 'assistant'
    prompt = context
    if has_own_answer:
        prompt = context[: _prompt_length(context)]

    chosen_dialogue = _join(prompt, answer_as_messages(chosen, standardise))
    rejected_dialogue = _join(prompt, answer_as_messages(rejected, standardise))
    if chosen_dialogue[-1]['role'] == rejected_dialogue[-1]['role'] == 'user':
        chosen_dialogue = dialogues.cut_after_last_answer(chosen_dialogue)
        rejected_dialogue = dialogues.cut_after_last_answer(rejected_dialogue)

    sides_are_equal = chosen_dialogue == rejected_dialogue
    if has_own_answer and (chosen_dialogue != context or sides_are_equal):
        return {'messages': context}
    if sides_are_equal:
        raise UnusableRow('The chosen and the rejected answer are the same')
    return {'messages': chosen_dialogue, **_rejected_column(chosen_dialogue, rejected_dialogue)}


def answer_as_messages(answer: object, standardise: StandardiseMessages) -> Messages:
    """Return an answer as standard messages. It may be a text, content parts, a message or a list of messages."""
    if isinstance(answer, list):
        if not are_content_parts(answer) or starts_with_message(answer):
            return standardise(answer)
    elif starts_with_message(answer):
        return standardise([answer])
    return standardise([{'role': 'assistant', 'content': answer}])


def _rejected_column(chosen_dialogue: Messages, rejected_dialogue: Messages) -> Row:
    """Return the rejected side as `rejected_response` if only the answers differ, or else as `rejected_messages`."""
    prompt_length = _prompt_length(chosen_dialogue)
    if prompt_length == 0:
        raise UnusableRow('It has no prompt')
    starts_alike = chosen_dialogue[:prompt_length] == rejected_dialogue[:prompt_length]
    if not starts_alike or _prompt_length(rejected_dialogue) > prompt_length:
        return {'rejected_messages': rejected_dialogue}

    rejected_answer = rejected_dialogue[prompt_length:]
    last_content = rejected_dialogue[-1]['content']
    if isinstance(last_content, str) and rejected_answer == [{'role': 'assistant', 'content': last_content}]:
        return {'rejected_response': last_content}
    return {'rejected_response': rejected_answer}


def _prompt_length(messages: Messages) -> int:
    """Return the number of messages up to and including the user's last one. It is 0 if the user never speaks."""
    length = 0
    for count, message in enumerate(messages, start=1):
        if message['role'] == 'user':
            length = count
    return length


def _join(prompt: Messages, answer: Messages) -> Messages:
    """Join an answer's turns to the row's prompt. A system prompt among those turns replaces the row's."""
    system = []
    if answer[0]['role'] == 'system':
        system = answer[:1]
    elif prompt and prompt[0]['role'] == 'system':
        system = prompt[:1]
    return system + dialogues.join(dialogues.without_system(prompt), dialogues.without_system(answer))
