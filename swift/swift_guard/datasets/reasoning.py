"""Move a message's `reasoning_content` into its content, inside the think block of the job's template."""

import re
from typing import Any, NamedTuple

from swift_guard.datasets.reading.message_formats import REASONING
from swift_guard.log import warn_once
from swift_guard.upstream import Row

# A template's `non_thinking_prefix` that is an empty think block, such as '<think>\n\n</think>\n\n'.
_EMPTY_BLOCK = re.compile(
    r'(?P<opening><[\w:]*think[\w:]*>\n?|<\|channel>thought\n)(?P<closing>\n?<(?:/|channel\|).*)', re.DOTALL
)
# A template's `thinking_prefix` that opens a think block, such as '<think>\n'.
_OPENING_TAG = re.compile(r'\s*<(?P<tag>[\w:]*think[\w:]*)>(?P<newline>\n?)')


class ThinkBlock(NamedTuple):
    """The texts that a template expects before and after the reasoning."""

    opening: str
    closing: str


def think_block(template_meta: Any) -> ThinkBlock | None:
    """Return the template's think block, or None. A template declares either an empty block or only its opening tag."""
    empty_block = _EMPTY_BLOCK.fullmatch(template_meta.non_thinking_prefix)
    if empty_block:
        return ThinkBlock(empty_block['opening'], empty_block['closing'])

    opening_tag = _OPENING_TAG.fullmatch(template_meta.thinking_prefix)
    if opening_tag:
        tag = opening_tag['tag']
        newline = opening_tag['newline']
        return ThinkBlock(opening_tag.group(), f'{newline}</{tag}>{newline}{newline}')
    return None


def write_into_content(messages: list[Row], template_meta: Any) -> None:
    """Put the reasoning of each assistant message in front of its content. The list is changed in place."""
    block = think_block(template_meta)
    # Go backwards, because a message may be removed.
    for index in reversed(range(len(messages))):
        message = messages[index]
        reasoning = message.pop(REASONING, None)
        content = message['content']
        if not reasoning or not isinstance(content, str) or message['role'] != 'assistant':
            continue

        if block is None:
            warn_once(
                f'The dataset has reasoning ({REASONING}), which is left out of training: the template '
                f'{template_meta.template_type} has no think block. Write the reasoning into the responses, or choose '
                'another --template.'
            )
        elif not content.lstrip().startswith(block.opening.strip()):  # the content may have a think block already
            message['content'] = block.opening + reasoning.strip('\n') + block.closing + content

        if not content:
            _merge_with_next_message(messages, index)


def _merge_with_next_message(messages: list[Row], index: int) -> None:
    """Remove a message that held only reasoning, where the next message continues the same response.

    The reader gives the reasoning its own message when a response has several content parts or has tool calls.
    """
    if index + 1 == len(messages):
        return
    message = messages[index]
    next_message = messages[index + 1]
    if next_message.get('role') == 'assistant' and isinstance(next_message['content'], str):
        next_message['content'] = message['content'] + next_message['content']
        del messages[index]
    elif next_message.get('role') == 'tool_call' and not message['content']:  # the template has no think block
        del messages[index]
