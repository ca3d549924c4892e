"""Translate one message from another tool's format into upstream's: its role, mask, reasoning, tool calls and content.

Upstream masks a message only as a unit. So one message may become several, for example if only some of its content
parts are trained. A *content part* is an item of a content list, such as {"type": "text", "text": "Hello"}.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from swift_guard.datasets.findings import UnusableRow
from swift_guard.datasets.reading.ambiguity import may_wrap_text
from swift_guard.datasets.reading.columns import normalise_name
from swift_guard.upstream import Row

Messages = list[Row]
ReportLeftOut = Callable[[str], None]  # is called with a description of something that is left out of training

REASONING = 'reasoning_content'  # the patch `message-fields` moves this key's text into the template's think block

# Another tool's role -> upstream's role.
_ROLE_ALIASES = {
    'human': 'user',
    'prompter': 'user',
    'gpt': 'assistant',
    'bot': 'assistant',
    'model': 'assistant',
    'chatgpt': 'assistant',
    'function': 'tool_response',
    'ipython': 'tool_response',
    'observation': 'tool_response',
    'developer': 'system',
    'function_call': 'tool_call',
}
_MODEL_ROLES = ('assistant', 'tool_call')  # the messages that the model writes, and is trained on

# Keys that hold a loss weight. False counts as 0, and true as 1.
_WEIGHT_KEYS = ('weight', 'loss_weight', 'train', 'training', 'trainable', 'step_loss_mask', 'loss_mask')
# Keys that hold a switch -> the value that means "do not train".
_SWITCH_KEYS = {'label': False, 'masked': True, 'mask': True}
# On a message that the model does not write, a true value under these keys asks for something that upstream cannot do.
_TRAINING_REQUEST_KEYS = ('train', 'training', 'trainable', 'weight')
_REASONING_KEYS = (REASONING, 'reasoning', 'thinking')  # also the types of content parts that hold reasoning
# The keys that upstream's preprocessor gets.
_UPSTREAM_KEYS = ('role', 'content', 'loss', 'loss_scale', 'tool_calls', 'tool_call_id')
# The keys that are recognised in any case, and with spaces around them.
_NORMALISED_KEYS = {*_UPSTREAM_KEYS, 'from', 'value'}
# A message has at least one of these keys.
_CONTENT_KEYS = frozenset({'content', 'value', 'tool_calls', 'function_call', 'refusal'})

_TEXT_PART_TYPES = ('text', 'input_text', 'output_text', 'refusal')
_MEDIA_PART_TYPES = ('image', 'audio', 'video')
_KNOWN_PART_TYPES = (
    *_TEXT_PART_TYPES,
    *_MEDIA_PART_TYPES,
    *_REASONING_KEYS,
    'redacted_thinking',
    'tool_call',
    'tool_use',
    'tool_result',
)
_PART_METADATA_KEYS = ('type', 'id', 'cache_control')


def number_as_text(value: object) -> object:
    """Return a number as the text that the file has for it, or None if it is not finite. Leave other values alone."""
    if not isinstance(value, (int, float)):
        return value
    if isinstance(value, float) and not math.isfinite(value):  # pandas writes NaN for an empty cell
        return None
    return getattr(value, 'written', None) or json.dumps(value)  # json_records.py sets `written`


def as_json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def role_of(message: object) -> str | None:
    """Return a message's role in upstream's terms, or None if the value is not an object with a role."""
    if not isinstance(message, dict):
        return None
    fields = {normalise_name(key): value for key, value in message.items() if value is not None}
    role = fields.get('from', fields.get('role'))
    if not isinstance(role, str):
        return None
    return _upstream_role(role)


def is_message(value: Any) -> bool:
    """Tell whether a value is an object with a role and some content."""
    return role_of(value) is not None and not _CONTENT_KEYS.isdisjoint(map(normalise_name, value))


def starts_with_message(value: object) -> bool:
    """Tell whether a value is meant as a message, even an incomplete one, or is a list that starts with one."""
    if isinstance(value, list) and value:
        value = value[0]
    return is_message(value) or (isinstance(value, dict) and 'role' in value)


def are_content_parts(content: object) -> bool:
    """Tell whether a value is a list of content parts."""
    if not isinstance(content, list):
        return False
    return any(map(_is_content_part, content)) and all(isinstance(item, dict) for item in content)


def translate_message(original: Row, report_left_out: ReportLeftOut) -> Messages:
    """Return the messages in upstream's format that stand for one message of the file."""
    fields = _normalise_keys(original)
    role = fields.pop('from', fields.get('role'))  # ShareGPT's keys are `from` and `value`
    if not isinstance(role, str):
        return [original]  # an object that holds a question with its answer, which upstream reads itself
    role = _upstream_role(role)
    fields['role'] = role
    fields['content'] = number_as_text(fields.pop('value', fields.get('content')))

    mask = _pop_mask(fields)
    reasoning = None
    if role in _MODEL_ROLES:
        fields = {**mask, **fields}  # upstream's own `loss` and `loss_scale` win
        reasoning = _pop_reasoning(fields)
        _translate_model_output(fields)
    elif fields.get('loss') or any(original.get(key) for key in _TRAINING_REQUEST_KEYS):
        report_left_out(f'a request to train on a {role} message')

    keys_to_keep: tuple[str, ...] = _UPSTREAM_KEYS
    if _is_tool_role(role):
        keys_to_keep += ('name',)
    for key, value in fields.items():
        if key not in keys_to_keep and value not in ('', [], {}):
            report_left_out(f'the key {key!r} of a message')
    message = {key: fields[key] for key in keys_to_keep if key in fields}
    return _split_message(message, reasoning, report_left_out)


def _upstream_role(role: str) -> str:
    role = normalise_name(role)
    return _ROLE_ALIASES.get(role, role)


def _is_tool_role(role: str) -> bool:
    """Tell whether the role is `tool`, `tool_call` or `tool_response`."""
    return role.startswith('tool')


def _normalise_keys(message: Row) -> Row:
    """Return a copy of the message with standard spellings of its keys, and without the nulls that tables pad with."""
    fields = {}
    for key, value in message.items():
        normalised_key = normalise_name(key)
        if normalised_key in _NORMALISED_KEYS:
            key = normalised_key
        fields[key] = value
    return {key: value for key, value in fields.items() if value is not None}


def _pop_mask(fields: Row) -> Row:
    """Remove other tools' weights and masks from a message or a content part, and return them as upstream's keys."""
    factors = []
    for key in _WEIGHT_KEYS:
        if isinstance(fields.get(key), (int, float)):
            factor = float(fields.pop(key))
            if not math.isnan(factor):  # pandas writes NaN for a message that has no weight
                factors.append(factor)
    for key, do_not_train in _SWITCH_KEYS.items():
        if isinstance(fields.get(key), bool):
            is_masked = fields.pop(key) == do_not_train
            factors.append(0.0 if is_masked else 1.0)

    weight = math.prod(factors)
    if weight <= 0:
        return {'loss': False}
    if weight == 1:  # the usual weight, so --loss_scale still decides
        return {}
    return {'loss_scale': weight}


def _pop_reasoning(fields: Row) -> str | None:
    """Remove the message's reasoning, and return it."""
    for key in _REASONING_KEYS:
        if isinstance(fields.get(key), str):
            return fields.pop(key)
    return None


def _translate_model_output(fields: Row) -> None:
    """Rewrite an assistant's `function_call`, `tool_calls`, `refusal` and `train_detail` in upstream's format."""
    function_call = fields.pop('function_call', None)  # OpenAI's older format
    if function_call:
        fields['tool_calls'] = [function_call]
    if isinstance(fields.get('tool_calls'), str):
        fields['tool_calls'] = json.loads(fields['tool_calls'] or '[]')

    if not fields['content'] and 'refusal' in fields:
        fields['content'] = fields.pop('refusal')
    if isinstance(fields['content'], str):
        spans = fields.pop('train_detail', None)
        if spans:
            fields['content'] = _spans_to_parts(fields['content'], spans)


def _spans_to_parts(text: str, spans: list[Row]) -> list[Row]:
    """Cut a text into content parts along axolotl's `train_detail`. Text that no span covers is not trained."""
    pieces = []  # (text, whether it is trained)
    position = 0
    for span in sorted(spans, key=lambda span: span['begin_offset']):
        begin = max(position, span['begin_offset'])
        end = span['end_offset'] + 1  # the offset is that of the span's last character
        pieces.append((text[position:begin], False))
        pieces.append((text[begin:end], span['train']))
        position = max(position, end)
    pieces.append((text[position:], False))
    return [{'type': 'text', 'text': piece, 'train': is_trained} for piece, is_trained in pieces if piece]


def _split_message(message: Row, reasoning: str | None, report_left_out: ReportLeftOut) -> Messages:
    """Return the message's reasoning, content and tool calls as messages, in that order.

    Upstream's own conversions would lose the reasoning of a message that has content parts or tool calls. So the
    reasoning stays on the message only if that is a plain text.
    """
    tool_calls = message.pop('tool_calls', None)
    messages = []
    if message['content'] or not tool_calls:
        messages = _translate_content(message, report_left_out)

    # The added messages are masked like the original one.
    assistant: Row = {key: message[key] for key in ('loss', 'loss_scale') if key in message}
    assistant['role'] = 'assistant'

    if reasoning:
        if len(messages) == 1 and messages[0]['role'] == 'assistant' and isinstance(messages[0]['content'], str):
            messages[0][REASONING] = reasoning
        else:
            messages.insert(0, {**assistant, 'content': '', REASONING: reasoning})
    if tool_calls:
        messages.append({**assistant, 'tool_calls': tool_calls})
    return messages


def _translate_content(message: Row, report_left_out: ReportLeftOut) -> Messages:
    """Return messages whose content upstream's template accepts. The content may be any JSON value."""
    content = message.get('content')
    if message['role'] == 'tool_call':
        return [{**message, 'content': call} for call in _split_parallel_calls(content)]
    is_tool_result = _is_tool_role(message['role'])

    is_single_part = isinstance(content, dict) and content.keys() == {'type', 'text'} and _is_content_part(content)
    if is_single_part and not is_tool_result:
        content = [content]
        message['content'] = content

    if isinstance(content, list) and are_content_parts(content):
        if is_tool_result and any(part.get('type') != 'text' for part in content):
            return [message]
        return _translate_parts(message, report_left_out)

    # Any other object or list is JSON for the model to read or to write. Upstream handles that of a tool's result.
    if isinstance(content, (dict, list)) and not _is_token_ids(content) and not is_tool_result:
        if may_wrap_text(content):
            raise UnusableRow(
                "A message's content is an object or a list that may only wrap the text. "
                'Write the content as a string, with the JSON inside the string if the model should learn JSON'
            )
        message['content'] = '' if content == [] else as_json_text(content)
    return [message]


def _is_token_ids(content: dict[str, Any] | list[Any]) -> bool:
    """Tell whether the content is already tokenised, which upstream accepts."""
    if isinstance(content, dict):
        return 'token_ids' in content
    return bool(content) and all(type(item) is int for item in content)


def _split_parallel_calls(content: Any) -> list[object]:
    """Return each call in the content of a `tool_call` message. LLaMA-Factory writes parallel calls as one list."""
    calls = content
    if isinstance(content, str) and content.startswith('['):
        try:
            calls = json.loads(content)
        except ValueError:
            return [content]
    if isinstance(calls, list) and calls and all(isinstance(call, dict) and 'name' in call for call in calls):
        return [as_json_text(call) for call in calls]
    return [content]


def _base_type(part_type: str) -> str:
    """Return a content part's type without OpenAI's affixes: 'image' for 'input_image' and for 'image_url'."""
    return part_type.removeprefix('input_').removesuffix('_url')


def _is_content_part(value: Any) -> bool:
    """Tell whether a value has the type of a content part. An answer may itself be a list of objects with a `type`."""
    return isinstance(value, dict) and _base_type(str(value.get('type'))) in _KNOWN_PART_TYPES


def _translate_parts(message: Row, report_left_out: ReportLeftOut) -> Messages:
    """Translate a message that has content parts. Neighbouring parts that are trained alike stay in one message."""
    common_fields = {key: value for key, value in message.items() if key != 'content'}
    messages: Messages = []
    for part_message in _message_for_each_part(message['role'], message['content'], report_left_out):
        part_message = {**common_fields, **part_message}
        if messages and _can_merge(messages[-1], part_message):
            messages[-1]['content'] += part_message['content']
        else:
            messages.append(part_message)

    # Upstream joins the text parts of questions and answers, but not those of other roles.
    for merged in messages:
        if merged['role'] not in ('user', *_MODEL_ROLES) and all(part['type'] == 'text' for part in merged['content']):
            merged['content'] = ''.join(part['text'] for part in merged['content'])
    return messages


def _can_merge(first: Row, second: Row) -> bool:
    """Tell whether two messages both hold content parts, and are equal in everything else."""
    if not isinstance(first['content'], list) or not isinstance(second['content'], list):
        return False
    return {**first, 'content': None} == {**second, 'content': None}


def _message_for_each_part(role: str, parts: list[Row], report_left_out: ReportLeftOut) -> Iterator[Row]:
    """Yield one message for each content part, with that part's own mask."""
    for original_part in parts:
        part = {key: value for key, value in original_part.items() if value is not None}
        part_type = str(part.get('type'))
        mask = _pop_mask(part)
        message: Row = {'role': role}
        if role in _MODEL_ROLES:
            message.update(mask)

        text_keys = [key for key in (part_type, 'text', 'value') if key in part]
        text = number_as_text(part[text_keys[0]]) if text_keys else ''
        has_payload = any(value for key, value in part.items() if key not in _PART_METADATA_KEYS)

        if part_type in _TEXT_PART_TYPES:
            if has_payload and not text_keys:
                raise UnusableRow("A content part of type 'text' has no 'text' key. Put its text under that key")
            yield {**message, 'content': [{'type': 'text', 'text': text}]}
        elif part_type in _REASONING_KEYS and role == 'assistant':
            yield {**message, 'content': '', REASONING: text}
        elif part_type == 'tool_call':
            yield {**message, 'role': 'tool_call', 'content': text or part.get('function', part)}
        elif part_type in ('tool_use', 'tool_result'):
            yield {**message, 'content': [part]}
        elif _base_type(part_type) in _MEDIA_PART_TYPES:
            yield {**message, 'content': [_translate_media_part(part, part_type)]}
        elif has_payload and part_type not in (*_REASONING_KEYS, 'redacted_thinking'):
            # The answer may depend on this part, as on an attached document.
            raise UnusableRow(
                f'A content part of type {part_type[:50]!r} cannot be read. Write it as text, or remove it'
            )
        else:
            report_left_out(f'a content part of type {part_type!r}')


def _translate_media_part(part: Row, part_type: str) -> Row:
    """Return a media part that upstream can read. Upstream looks only under the key that the type names."""
    medium = _base_type(part_type)
    source = _media_source(part, part_type, medium)
    if source is None:
        return part
    is_readable_as_it_is = source is part.get(part_type) and not part_type.startswith('input_')
    if is_readable_as_it_is:
        return part
    return {'type': medium, medium: source}


def _media_source(part: Row, part_type: str, medium: str) -> object:
    """Return the path or the URL of a media part. Inline data becomes a data URL. Return None if there is neither."""
    for key in (part_type, medium, f'{medium}_url', 'url', 'path', 'value'):
        source = part.get(key)
        if not source:
            continue
        if isinstance(source, dict) and 'data' in source:
            return f'data:{medium}/{source.get("format", "*")};base64,{source["data"]}'
        return source

    base64_data = part.get('base64')
    if not base64_data:
        return base64_data  # None, or an empty value that the row's encoding will refuse
    return f'data:{medium}/*;base64,{base64_data}'
