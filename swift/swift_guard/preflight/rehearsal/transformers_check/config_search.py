"""Look for a config key that Megatron reads differently from transformers.

The search changes one key at a time in the config that transformers gets. If transformers then agrees with Megatron,
Megatron has built its model as if the key had that other value. So the search needs no list of known keys.
"""

import copy
import json
from collections.abc import Callable, Iterator
from typing import Any

from swift_guard.cluster.waiting import Deadline
from swift_guard.upstream import Config

_TIME_LIMIT_SECONDS = 60
_UNREACHABLE_LENGTH = 1 << 30  # as the size of a window or a chunk, this number turns it off
# Keys with these endings decide the shapes of weights or describe the tokenizer. Ignoring one cannot go unnoticed.
_SKIPPED_KEY_ENDINGS = ('hidden_size', 'intermediate_size', 'vocab_size', '_dim', '_heads', '_rank', '_token_id')
# For a key whose name has one of these parts, the values that a model has without that feature.
_PLAIN_VALUES = {'_act': ['silu', 'gelu'], 'topk_method': ['greedy'], 'scor': ['softmax', 'sigmoid']}


def find_cause(config: Config, agrees: Callable[[Config], bool]) -> str | None:
    """Return a sentence that names the key which makes `agrees` true, or None if no single key does."""
    import transformers

    deadline = Deadline(_TIME_LIMIT_SECONDS)
    text_config = config.get_text_config()
    general_keys = transformers.PretrainedConfig().to_dict().keys()
    defaults = vars(type(text_config)())

    for key, value in vars(text_config).items():
        if key in general_keys or key.startswith('_') or key.endswith(_SKIPPED_KEY_ENDINGS):
            continue
        for other_value in _other_values(key, value, defaults.get(key)):
            if deadline.passed():
                return None
            if _agrees_with_change(config, key, other_value, agrees):
                return (
                    f'Megatron does not follow `{key}` in the config: it computes what transformers computes with '
                    f'{json.dumps(other_value)} instead of {json.dumps(value)}.'
                )
    return None


def _agrees_with_change(config: Config, key: str, value: object, agrees: Callable[[Config], bool]) -> bool:
    try:
        changed = copy.deepcopy(config)
        setattr(changed.get_text_config(), key, value)
        return agrees(changed)
    except Exception:  # many changes give a config that transformers cannot build or run
        return False


def _other_values(key: str, value: Any, default: Any) -> list[Any]:
    """Return the values that Megatron may have assumed for a key, without repeats and without its real value."""
    others = []
    for candidate in _candidates(key, value, default):
        if candidate != value and candidate not in others:
            others.append(candidate)
    return others


def _candidates(key: str, value: Any, default: Any) -> Iterator[Any]:
    """Yield the key's default, and the values that turn its feature off."""
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int | float):
        yield from (default, None, type(value)(1), type(value)(0))
        if 'window' in key or 'chunk' in key:
            yield _UNREACHABLE_LENGTH
    elif isinstance(value, str):
        yield default
        for name_part, plain_values in _PLAIN_VALUES.items():
            if name_part in key:
                yield from plain_values
    elif isinstance(value, list):
        yield []
        for item in value:  # in a list with one item per layer, all layers become alike
            yield [item] * len(value)
    elif isinstance(value, dict):  # the parameters of the rotary embedding
        yield {**value, 'rope_type': 'default'}
        for left_out in value:
            yield {name: item for name, item in value.items() if name != left_out}
