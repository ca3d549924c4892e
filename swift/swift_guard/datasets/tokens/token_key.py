"""Compute the cache key of a dataset's tokens from everything that they depend on: the rows and the template."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from swift_guard.datasets import cache
from swift_guard.upstream import Dataset, Table, Template, Tokenizer

# These attributes of a template affect batches, not rows. Leaving them out lets one entry serve every parallel layout.
_BATCHING_ATTRIBUTES = ('use_megatron', 'padding_free', 'packing', 'padding_side', 'sequence_parallel_size')
_TOKENIZER_OPTIONS = ('chat_template', 'special_tokens_map', 'split_special_tokens')
_MEMORY_ADDRESS = re.compile(r' at 0x[0-9a-f]+')  # in a `repr`; it differs at each launch


def rows_key(dataset: Dataset) -> list[str]:
    """Return digests of the rows' content and order. A `datasets` fingerprint says only how the rows were made."""
    digests = [cache.digest(_raw_bytes(dataset.data.table))]
    if dataset._indices is not None:  # the rows were shuffled or selected
        digests.append(cache.digest(_raw_bytes(dataset._indices.table)))
    return digests


def template_key(template: Template, plugins: list[str]) -> list[object]:
    """Return values that identify the tokenizer, the template, the loss scale and the source code of each."""
    # A tokenizer changes its own options when it is called. One call puts them into the same state at each launch.
    template._tokenize('a')
    template_meta = _MEMORY_ADDRESS.sub('', repr(vars(template.template_meta)))
    return [
        _tokenizer_key(template.tokenizer),
        template_meta,
        _plain_attributes(template),
        _plain_attributes(template.loss_scale),
        _source_digests([template, template.loss_scale, template.tokenizer], plugins),
    ]


def _raw_bytes(table: Table) -> Iterator[bytes]:
    """Yield the schema and the memory buffers of an Arrow table."""
    yield str(table.schema).encode()
    for column in table.columns:
        for chunk in column.chunks:
            yield f'{chunk.offset},{len(chunk)}'.encode()  # a chunk may be a slice of its buffers
            for buffer in chunk.buffers():
                if buffer:
                    yield buffer


def _tokenizer_key(tokenizer: Tokenizer) -> list[object]:
    """Return a digest of the tokenizer's vocabulary and rules, and the options that affect its tokens."""
    backend = getattr(tokenizer, 'backend_tokenizer', None)
    if backend:
        definition = backend.to_str()
    else:  # a tokenizer that is written in Python cannot serialise its rules
        vocabulary = sorted(tokenizer.get_vocab().items())
        definition = ascii((vocabulary, tokenizer.name_or_path))
    options = [getattr(tokenizer, name, 0) for name in _TOKENIZER_OPTIONS]
    return [cache.digest([definition.encode()]), options]


def _plain_attributes(instance: object) -> list[object]:
    """Return (name, value) for each attribute that is plain data and may affect the tokens, sorted by name."""
    attributes: list[object] = []
    for name in sorted(vars(instance)):
        if name in _BATCHING_ATTRIBUTES or name.endswith('_cache'):
            continue
        value = vars(instance)[name]
        if _is_plain_data(value):
            attributes.append((name, value))
    return attributes


def _is_plain_data(value: object) -> bool:
    """Tell whether a value consists only of strings, numbers and None, whose `repr` is the same at each launch."""
    if isinstance(value, dict):
        return all(map(_is_plain_data, value.values()))
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain_data, value))
    return value is None or isinstance(value, (str, int, float))


def _source_digests(instances: list[object], plugins: list[str]) -> list[str]:
    """Return a digest of each plugin, and of each file that defines a class or a base class of these objects."""
    files = set(plugins)
    for instance in instances:
        for cls in type(instance).__mro__:
            with contextlib.suppress(TypeError, OSError):  # the class is built in, or was typed into a notebook
                files.add(inspect.getsourcefile(cls) or '')

    digests = []
    for file in files:
        path = Path(file).expanduser()  # as upstream does when it imports a plugin
        if path.is_file():
            digests.append(cache.file_digest(path))
    return sorted(digests)
