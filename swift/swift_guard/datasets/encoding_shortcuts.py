"""Faster ways to the same tokens, for the length of a batch. A few rows of each are checked without them."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any

from swift_guard.patching import swapped
from swift_guard.upstream import Template, Tokenizer, swift

_SHORT_TEXT = 128  # the pieces that a template repeats in every row
_IMMUTABLE = (str, int, float, bool, type(None))
Pieces = tuple[list[Any], list[Any]]  # of a row's text, and their loss scales


def _plain_backend(template: Template) -> Tokenizer:
    """The Rust tokenizer, if nothing between it and the template changes the text or the tokens."""
    from transformers import PreTrainedTokenizerFast as Base

    tokenizer, methods = template.tokenizer, ('__call__', '_encode_plus', '_batch_encode_plus', '_call_one')
    inherited = all(getattr(type(tokenizer), name, None) is getattr(Base, name, None) for name in methods)
    plain = isinstance(tokenizer, Base) and inherited
    if not plain or type(template)._tokenize is not swift.template.Template._tokenize or '_tokenize' in vars(template):
        return None
    template._tokenize('a')  # sets the backend's options as each of upstream's calls does
    return tokenizer.backend_tokenizer if hasattr(tokenizer.backend_tokenizer, 'encode_batch_fast') else None


def _is_a_message(value: Any) -> bool:
    return type(value) is dict and len(value) == 2 and type(value.get('role')) is type(value.get('content')) is str


def _copy(value: Any) -> object:
    """Upstream deep-copies each row four times, and rows are plain data."""
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) is str else _copy(item) for key, item in value.items()}
    if kind is list:
        return [item.copy() if _is_a_message(item) else _copy(item) for item in value]
    return value if kind in _IMMUTABLE else copy.deepcopy(value)


def _remembering(function: Callable[..., list[int]]) -> Callable[..., object]:
    """For short texts."""
    remembered = lru_cache(maxsize=1024)(function)

    def call(*args: object, **options: object) -> object:
        if (
            len(args) == 1
            and type(args[0]) is str
            and len(args[0]) <= _SHORT_TEXT
            and not options.keys() - {'add_special_tokens'}
        ):
            return list(remembered(*args, **options))
        return function(*args, **options)

    return call


def _directly(backend: Tokenizer, usual: Callable[..., list[int]]) -> Callable[..., list[int]]:
    """transformers' wrapper, and the offsets that it asks for, cost as much as the tokens themselves."""

    def tokenize(context: object, **options: object) -> list[int]:
        if options or not isinstance(context, str):
            return usual(context, **options)
        return backend.encode_batch_fast([context], add_special_tokens=False)[0].ids

    return tokenize


def _splitting_only_if_needed(split: Callable[..., Pieces], tags: list[str]) -> Callable[..., Pieces]:
    """Upstream builds and runs a regular expression for media tags on every piece of every row."""
    has_a_tag = re.compile('|'.join(map(re.escape, tags))).search

    def parts(contexts: list[object], scales: list[float]) -> Pieces:
        pieces = [
            ([each], [scale]) if type(each) is str and each and not has_a_tag(each) else split([each], [scale])
            for each, scale in zip(contexts, scales, strict=False)
        ]
        return [each for own, _ in pieces for each in own], [each for _, own in pieces for each in own]

    return parts


def _only_at_suffixes(unmask: Callable[..., None]) -> Callable[..., None]:
    """Upstream walks every label in Python for a masked suffix that follows an answer. It is shown those places."""

    def at_each(input_ids: list[int], labels: list[int], loss_scale: list[float] | None, suffix: list[int]) -> None:
        place, places = -1, []
        with suppress(ValueError):  # there is no further one
            while suffix:
                place = input_ids.index(suffix[0], place + 1)
                if place and labels[place] < 0 <= labels[place - 1]:
                    places.append(slice(place - 1, place + len(suffix)))
        for near in places:
            own_labels, own_scale = labels[near], loss_scale and loss_scale[near]
            unmask(input_ids[near], own_labels, own_scale, suffix)
            labels[near] = own_labels
            if loss_scale and own_scale:
                loss_scale[near] = own_scale

    return at_each


@contextmanager
def taken(template: Template) -> Iterator[None]:
    from swift.template import base, template_inputs

    with ExitStack() as stack:
        for module in (base, template_inputs):
            stack.enter_context(swapped(module, deepcopy=_copy))
        if (split := template._split_special_tokens) is base.Template._split_special_tokens:
            split = _splitting_only_if_needed(split, base.Template.special_tokens)
            stack.enter_context(swapped(template, _split_special_tokens=split))
        if template._add_dynamic_eos is base.Template._add_dynamic_eos:
            stack.enter_context(swapped(template, _add_dynamic_eos=_only_at_suffixes(template._add_dynamic_eos)))
        if (backend := _plain_backend(template)) is not None:
            stack.enter_context(swapped(template, _tokenize=_remembering(_directly(backend, template._tokenize))))
            stack.enter_context(swapped(template.tokenizer, encode=_remembering(template.tokenizer.encode)))
        yield
