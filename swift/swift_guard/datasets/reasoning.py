"""A message's reasoning, in the think block of the job's template."""

import re
from typing import Any

from swift_guard.datasets.reading.turns import REASONING
from swift_guard.log import warn_once
from swift_guard.upstream import Row

_EMPTY_BLOCK = re.compile(r'(<[\w:]*think[\w:]*>\n?|<\|channel>thought\n)(\n?<(?:/|channel\|).*)', re.DOTALL)
_OPENING = re.compile(r'\s*<([\w:]*think[\w:]*)>(\n?)')


def think_block(meta: Any) -> tuple[str, str] | None:
    """What stands before and after the reasoning. Templates state it as an empty block, or as its opening."""
    if empty := _EMPTY_BLOCK.fullmatch(meta.non_thinking_prefix):
        return empty[1], empty[2]
    if opening := _OPENING.fullmatch(meta.thinking_prefix):
        return opening[0], f'{opening[2]}</{opening[1]}>{opening[2] * 2}'
    return None


def write_into_content(messages: list[Row], meta: Any) -> None:
    block = think_block(meta)
    for index, message in reversed(list(enumerate(messages))):
        thought, content = message.pop(REASONING, None), message['content']
        if not thought or not isinstance(content, str) or message['role'] != 'assistant':
            continue
        if not block:
            warn_once(
                f'The dataset has reasoning ({REASONING}), which is left out of training: the template '
                f'{meta.template_type} has no think block. Write it into the answers, or choose another --template.'
            )
        elif not content.lstrip().startswith(block[0].strip()):
            message['content'] = block[0] + thought.strip('\n') + block[1] + content
        following = messages[index + 1] if index + 1 < len(messages) else {}
        if not content and following.get('role') == 'assistant' and isinstance(following['content'], str):
            following['content'] = messages.pop(index)['content'] + following['content']
        elif not message['content'] and following.get('role') == 'tool_call':
            del messages[index]
