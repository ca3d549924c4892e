"""Make `template.encode` faster without changing its result. This file is a part of the patch `tokenise-once`.

`apply` swaps a few of upstream's functions while one batch of rows is encoded. A function that a subclass or a plugin
has overridden is left alone. `tokens/encoder.py` encodes a few rows of each batch again without the shortcuts, and
stores no tokens if the results differ.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

from swift_guard.patching import swapped
from swift_guard.upstream import Template, Tokenizer, swift

# Texts up to this length are cached. They are mostly the pieces that a template repeats in every row.
_MAX_CACHED_CHARACTERS = 128
_IMMUTABLE_TYPES = (str, int, float, bool, type(None))
# The methods through which a call of a transformers tokenizer reaches the Rust tokenizer.
_ENCODING_METHODS = ('__call__', '_encode_plus', '_batch_encode_plus', '_call_one')

ScaledContexts = tuple[list[Any], list[Any]]  # the pieces of a row's text, and the loss scale of each piece


@contextmanager
def apply(template: Template) -> Iterator[None]:
    """Turn on, for the duration of the block, each shortcut that is safe for this template."""
    from swift.template import base, template_inputs

    with ExitStack() as stack:
        for module in (base, template_inputs):
            stack.enter_context(swapped(module, deepcopy=_fast_deepcopy))

        if template._split_special_tokens is base.Template._split_special_tokens:
            split = _split_only_texts_with_tags(template._split_special_tokens, base.Template.special_tokens)
            stack.enter_context(swapped(template, _split_special_tokens=split))

        if template._add_dynamic_eos is base.Template._add_dynamic_eos:
            add_dynamic_eos = _unmask_only_near_suffixes(template._add_dynamic_eos)
            stack.enter_context(swapped(template, _add_dynamic_eos=add_dynamic_eos))

        backend = _rust_tokenizer(template)
        if backend is not None:
            tokenize = _tokenize_directly(backend, template._tokenize)
            stack.enter_context(swapped(template, _tokenize=_cache_short_texts(tokenize)))
            stack.enter_context(swapped(template.tokenizer, encode=_cache_short_texts(template.tokenizer.encode)))
        yield


def _fast_deepcopy(value: Any) -> object:
    """Copy plain data faster than `copy.deepcopy` does. Upstream deep-copies each row four times."""
    value_type = type(value)
    if value_type is dict:
        return {key: item if type(item) is str else _fast_deepcopy(item) for key, item in value.items()}
    if value_type is list:
        return [item.copy() if _is_text_message(item) else _fast_deepcopy(item) for item in value]
    if value_type in _IMMUTABLE_TYPES:
        return value
    return copy.deepcopy(value)


def _is_text_message(value: Any) -> bool:
    """Tell whether a value is a message of two strings, for which a shallow copy is enough."""
    if type(value) is not dict or len(value) != 2:
        return False
    return type(value.get('role')) is str and type(value.get('content')) is str


def _split_only_texts_with_tags(
    split: Callable[..., ScaledContexts], media_tags: list[str]
) -> Callable[..., ScaledContexts]:
    """Wrap `_split_special_tokens` so that it skips each piece of text that has no media tag.

    Upstream builds and runs a regular expression for tags such as `<image>` on every piece of every row.
    """
    find_tag = re.compile('|'.join(map(re.escape, media_tags))).search

    def split_special_tokens(contexts: list[object], scales: list[float]) -> ScaledContexts:
        new_contexts: list[object] = []
        new_scales: list[float] = []
        for context, scale in zip(contexts, scales, strict=False):
            # An empty text goes to upstream too, which removes it.
            if type(context) is str and context and not find_tag(context):
                new_contexts.append(context)
                new_scales.append(scale)
            else:
                parts, part_scales = split([context], [scale])
                new_contexts += parts
                new_scales += part_scales
        return new_contexts, new_scales

    return split_special_tokens


def _unmask_only_near_suffixes(unmask: Callable[..., None]) -> Callable[..., None]:
    """Wrap `_add_dynamic_eos` so that it sees only the slices of the labels where the template's suffix may be.

    Upstream unmasks the template's suffix where it follows a response. To find those places, it walks over every label
    in Python.
    """

    def add_dynamic_eos(
        input_ids: list[int], labels: list[int], loss_scale: list[float] | None, suffix: list[int]
    ) -> None:
        for window in _possible_suffixes(input_ids, labels, suffix):
            window_labels = labels[window]
            window_scale = loss_scale[window] if loss_scale else loss_scale
            unmask(input_ids[window], window_labels, window_scale, suffix)  # changes the two lists in place
            labels[window] = window_labels
            if loss_scale and window_scale:
                loss_scale[window] = window_scale

    return add_dynamic_eos


def _possible_suffixes(input_ids: list[int], labels: list[int], suffix: list[int]) -> list[slice]:
    """Return the slices of `input_ids` where `suffix`, the template's end-of-turn tokens, may follow a response.

    Each slice starts at a supervised token that is followed by the suffix's first token, with a masked label.
    """
    if not suffix:
        return []
    windows: list[slice] = []
    position = -1
    while True:
        try:
            position = input_ids.index(suffix[0], position + 1)
        except ValueError:  # there is no further occurrence
            return windows
        if position > 0 and labels[position] < 0 and labels[position - 1] >= 0:
            windows.append(slice(position - 1, position + len(suffix)))


def _rust_tokenizer(template: Template) -> Tokenizer:
    """Return the Rust tokenizer, or None if any code between it and the template may change the text or the tokens."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = template.tokenizer
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return None
    for name in _ENCODING_METHODS:
        if getattr(type(tokenizer), name, None) is not getattr(PreTrainedTokenizerFast, name, None):
            return None
    if type(template)._tokenize is not swift.template.Template._tokenize or '_tokenize' in vars(template):
        return None

    template._tokenize('a')  # sets the Rust tokenizer's options, as each of upstream's calls does
    if not hasattr(tokenizer.backend_tokenizer, 'encode_batch_fast'):
        return None
    return tokenizer.backend_tokenizer


def _tokenize_directly(backend: Tokenizer, upstream_tokenize: Callable[..., list[int]]) -> Callable[..., list[int]]:
    """Return a `_tokenize` that calls the Rust tokenizer itself.

    The transformers wrapper, and the character offsets that it asks for, cost as much time as the tokens themselves.
    """

    def tokenize(context: object, **options: object) -> list[int]:
        if options or not isinstance(context, str):
            return upstream_tokenize(context, **options)
        return backend.encode_batch_fast([context], add_special_tokens=False)[0].ids

    return tokenize


def _cache_short_texts(tokenize: Callable[..., list[int]]) -> Callable[..., object]:
    """Wrap a tokenising function so that it handles each short text only once."""
    cached_tokenize = lru_cache(maxsize=1024)(tokenize)

    def tokenize_with_cache(*args: object, **options: object) -> object:
        is_short_text = len(args) == 1 and type(args[0]) is str and len(args[0]) <= _MAX_CACHED_CHARACTERS
        if is_short_text and options.keys() <= {'add_special_tokens'}:
            return list(cached_tokenize(*args, **options))  # a copy, because the caller may change the list
        return tokenize(*args, **options)

    return tokenize_with_cache
