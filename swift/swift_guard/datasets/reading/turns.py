"""One message, as other tools write it, in upstream's terms: masks, reasoning, tool calls and content parts."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from swift_guard.datasets.findings import Unusable
from swift_guard.datasets.reading.columns import folded
from swift_guard.datasets.reading.guesses import may_wrap_text
from swift_guard.upstream import Row

REASONING = 'reasoning_content'  # the template puts it into its think block
Complain = Callable[[str], None]  # is told what is left out of training

_ROLES = {
    **dict.fromkeys(('human', 'prompter'), 'user'),
    **dict.fromkeys(('gpt', 'bot', 'model', 'chatgpt'), 'assistant'),
    **dict.fromkeys(('function', 'ipython', 'observation'), 'tool_response'),
    'developer': 'system',
    'function_call': 'tool_call',
}
_SPOKEN = ('assistant', 'tool_call')
_WEIGHTS = ('weight', 'loss_weight', 'train', 'training', 'trainable', 'step_loss_mask', 'loss_mask')
_SWITCHES = {'label': False, 'masked': True, 'mask': True}  # -> the value that means "do not train"
_THOUGHTS = (REASONING, 'reasoning', 'thinking')
_TEXT_PARTS = ('text', 'input_text', 'output_text', 'refusal')
_MEDIA = ('image', 'audio', 'video')
_PASSED_ON = ('role', 'content', 'loss', 'loss_scale', 'tool_calls', 'tool_call_id')
_FOLDED = {*_PASSED_ON, 'from', 'value'}
_SAID = frozenset({'content', 'value', 'tool_calls', 'function_call', 'refusal'})
_PART_METADATA = ('type', 'id', 'cache_control')


def as_written(value: object) -> object:
    """Where text belongs. Lists and objects are left alone."""
    if isinstance(value, float) and not math.isfinite(value):  # pandas' empty cell
        return None
    return getattr(value, 'written', None) or json.dumps(value) if isinstance(value, (int, float)) else value


def as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def speaker(message: object) -> str | None:
    """Return a message's role in upstream's terms, or None if the value is not an object with a role."""
    if not isinstance(message, dict):
        return None
    fields = {folded(key): value for key, value in message.items() if value is not None}
    role = fields.get('from', fields.get('role'))
    if not isinstance(role, str):
        return None
    return _ROLES.get(folded(role), folded(role))


def is_message(value: Any) -> bool:
    """Tell whether a value is an object with a role and something said."""
    return speaker(value) is not None and not _SAID.isdisjoint(map(folded, value))


def starts_with_a_turn(value: object) -> bool:
    """Tell whether a value is meant as a message, even an incomplete one, or is a list that starts with one."""
    first = value[0] if isinstance(value, list) and value else value
    return is_message(first) or (isinstance(first, dict) and 'role' in first)


def _take_mask(fields: Row) -> Row:
    """A weight of 1 is the usual one, so --loss_scale still decides."""
    weights = [fields.pop(key) for key in _WEIGHTS if isinstance(fields.get(key), (int, float))]
    weights += [fields.pop(key) != off for key, off in _SWITCHES.items() if isinstance(fields.get(key), bool)]
    weight = math.prod(map(float, weights))
    return {'loss': False} if weight <= 0 else {'loss_scale': weight} if weight != 1 else {}


def _is_part(part: Any) -> bool:
    """An answer may itself be a list of objects that have a type."""
    kind = str(part.get('type')).removeprefix('input_').removesuffix('_url') if isinstance(part, dict) else ''
    return kind in (*_TEXT_PARTS, *_MEDIA, *_THOUGHTS, 'tool_call', 'tool_use', 'tool_result', 'redacted_thinking')


def are_parts(content: object) -> bool:
    """Tell whether a value is a list of content parts."""
    if not isinstance(content, list):
        return False
    return any(map(_is_part, content)) and all(isinstance(each, dict) for each in content)


def _media_part(part: Row, kind: str) -> Row:
    """Upstream looks for the file only under the key that the type names."""
    medium = kind.removeprefix('input_').removesuffix('_url')
    keys = (kind, medium, f'{medium}_url', 'url', 'path', 'value')
    source = next(filter(None, map(part.get, keys)), None)
    if isinstance(source, dict) and 'data' in source:
        source = f'data:{medium}/{source.get("format", "*")};base64,{source["data"]}'
    source = source or part.get('base64') and f'data:{medium}/*;base64,{part["base64"]}'
    known = source is None or (source is part.get(kind) and not kind.startswith('input_'))
    return part if known else {'type': medium, medium: source}


def _pieces(role: str, parts: list[Row], complain: Complain) -> Iterator[Row]:
    """A message for each part."""
    for given in parts:
        part = {key: value for key, value in given.items() if value is not None}
        kind, mask = str(part.get('type')), _take_mask(part)
        said = next((as_written(part[key]) for key in (kind, 'text', 'value') if key in part), '')
        piece = {'role': role, **(mask if role in _SPOKEN else {})}
        has_payload = any(value for key, value in part.items() if key not in _PART_METADATA)
        if kind in _TEXT_PARTS:
            if has_payload and part.keys().isdisjoint({kind, 'text', 'value'}):
                raise Unusable("A content part of type 'text' has no 'text' key. Put its text under that key")
            yield {**piece, 'content': [{'type': 'text', 'text': said}]}
        elif kind in _THOUGHTS and role == 'assistant':
            yield {**piece, 'content': '', REASONING: said}
        elif kind == 'tool_call':
            yield {**piece, 'role': 'tool_call', 'content': said or part.get('function', part)}
        elif kind in ('tool_use', 'tool_result'):
            yield {**piece, 'content': [part]}
        elif kind.removeprefix('input_').removesuffix('_url') in _MEDIA:
            yield {**piece, 'content': [_media_part(part, kind)]}
        elif has_payload and kind not in (*_THOUGHTS, 'redacted_thinking'):
            # The answer may depend on this part, as on an attached document.
            raise Unusable(f'A content part of type {kind[:50]!r} cannot be read. Write it as text, or remove it')
        else:
            complain(f'a content part of type {kind!r}')


def _from_parts(message: Row, complain: Complain) -> list[Row]:
    """Neighbouring parts that are trained alike stay in one message."""
    shared = {key: value for key, value in message.items() if key != 'content'}
    joined: list[Row] = []
    for piece in _pieces(message['role'], message['content'], complain):
        piece, last = {**shared, **piece}, joined[-1] if joined else {}
        both_lists = isinstance(piece['content'], list) and isinstance(last.get('content'), list)
        if both_lists and {**last, 'content': None} == {**piece, 'content': None}:
            last['content'] += piece['content']
        else:
            joined.append(piece)
    for each in joined:  # upstream joins the parts of questions and answers only
        if each['role'] not in ('user', *_SPOKEN) and all(part['type'] == 'text' for part in each['content']):
            each['content'] = ''.join(part['text'] for part in each['content'])
    return joined


def _spans(text: str, details: list[Row]) -> list[Row]:
    """axolotl's `train_detail`. An end offset is the last character, and what no span covers is not trained."""
    parts, at = [], 0
    for span in sorted(details, key=lambda each: each['begin_offset']):
        begin, end = max(at, span['begin_offset']), span['end_offset'] + 1
        parts += [(text[at:begin], False), (text[begin:end], span['train'])]
        at = max(at, end)
    return [{'type': 'text', 'text': said, 'train': train} for said, train in (*parts, (text[at:], False)) if said]


def _calls(content: Any) -> list[object]:
    """LLaMA-Factory writes parallel calls as one list."""
    try:
        calls = json.loads(content) if isinstance(content, str) and content.startswith('[') else content
    except ValueError:
        return [content]
    several = isinstance(calls, list) and calls and all(isinstance(call, dict) and 'name' in call for call in calls)
    return list(map(as_text, calls)) if several else [content]


def _with_content(message: Row, complain: Complain) -> list[Row]:
    role, content = message['role'], message.get('content')
    if role == 'tool_call':
        return [{**message, 'content': call} for call in _calls(content)]
    is_one_part = isinstance(content, dict) and content.keys() == {'type', 'text'} and _is_part(content)
    if is_one_part and not role.startswith('tool'):
        content = [content]
        message['content'] = content
    if isinstance(content, list) and are_parts(content):
        from_a_tool = role.startswith('tool') and any(part.get('type') != 'text' for part in content)
        return [message] if from_a_tool else _from_parts(message, complain)
    tokens = 'token_ids' in content if isinstance(content, dict) else _are_tokens(content)
    if isinstance(content, (dict, list)) and not tokens and not role.startswith('tool'):
        if may_wrap_text(content):
            raise Unusable(
                "A message's content is an object or a list that may only wrap the text. "
                'Write the content as a string, with the JSON inside the string if the model should learn JSON'
            )
        message['content'] = as_text(content) if content != [] else ''
    return [message]


def _are_tokens(content: object) -> bool:
    return isinstance(content, list) and bool(content) and all(type(each) is int for each in content)


def translated(given: Row, complain: Complain) -> list[Row]:
    fields = {folded(key) if folded(key) in _FOLDED else key: value for key, value in given.items()}
    fields = {key: value for key, value in fields.items() if value is not None}  # tables pad with nulls
    if not isinstance(role := fields.pop('from', fields.get('role')), str):
        return [given]  # a question with its answer
    fields['role'] = role = _ROLES.get(folded(role), folded(role))
    fields['content'] = as_written(fields.pop('value', fields.get('content')))
    mask = _take_mask(fields)
    thought = None
    if role in _SPOKEN:
        fields = {**mask, **fields}
        thought = next((fields.pop(key) for key in _THOUGHTS if isinstance(fields.get(key), str)), None)
        if call := fields.pop('function_call', None):
            fields['tool_calls'] = [call]
        if isinstance(fields.get('tool_calls'), str):
            fields['tool_calls'] = json.loads(fields['tool_calls'] or '[]')
        if not fields['content'] and 'refusal' in fields:
            fields['content'] = fields.pop('refusal')
        if isinstance(fields['content'], str) and (details := fields.pop('train_detail', None)):
            fields['content'] = _spans(fields['content'], details)
    elif fields.get('loss') or any(given.get(key) for key in ('train', 'training', 'trainable', 'weight')):
        complain(f'a request to train on a {role} message')
    kept = (*_PASSED_ON, 'name') if role.startswith('tool') else _PASSED_ON
    for key in (key for key, value in fields.items() if key not in kept and value not in ('', [], {})):
        complain(f'the key {key!r} of a message')
    return _in_order({key: fields[key] for key in kept if key in fields}, thought, complain)


def _in_order(message: Row, thought: str | None, complain: Complain) -> list[Row]:
    """Reasoning, answer, calls. Upstream's own conversions would lose the reasoning of a message that has more."""
    calls = message.pop('tool_calls', None)
    turns = _with_content(message, complain) if message['content'] or not calls else []
    speaker = {key: message[key] for key in ('loss', 'loss_scale') if key in message} | {'role': 'assistant'}
    if thought and len(turns) == 1 and turns[0]['role'] == 'assistant' and isinstance(turns[0]['content'], str):
        turns[0][REASONING] = thought
    elif thought:
        turns.insert(0, {**speaker, 'content': '', REASONING: thought})
    return [*turns, {**speaker, 'tool_calls': calls}] if calls else turns
