"""Everything that the tokens of a dataset depend on."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from swift_guard.datasets import cache
from swift_guard.upstream import Dataset, Table, Template, Tokenizer

# They shape batches, not rows, and leaving them out lets one cache serve every layout.
_NOT_FOR_ENCODING = ('use_megatron', 'padding_free', 'packing', 'padding_side', 'sequence_parallel_size')
_ADDRESS = re.compile(r' at 0x[0-9a-f]+')


def _buffers(table: Table) -> Iterator[bytes]:
    yield str(table.schema).encode()
    for chunk in (chunk for column in table.columns for chunk in column.chunks):
        yield f'{chunk.offset},{len(chunk)}'.encode()
        yield from filter(None, chunk.buffers())


def of_rows(dataset: Dataset) -> list[str]:
    """By content. A fingerprint of `datasets` says only how the rows were made."""
    return [cache.digest(_buffers(part.table)) for part in (dataset.data, dataset._indices) if part is not None]


def _of_tokenizer(tokenizer: Tokenizer) -> list[object]:
    backend = getattr(tokenizer, 'backend_tokenizer', None)
    rules = backend.to_str() if backend else ascii((sorted(tokenizer.get_vocab().items()), tokenizer.name_or_path))
    options = [getattr(tokenizer, key, 0) for key in ('chat_template', 'special_tokens_map', 'split_special_tokens')]
    return [cache.digest([rules.encode()]), options]


def _is_data(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (str, int, float))


def _settings(holder: object) -> list[object]:
    wanted = (name for name in vars(holder) if name not in _NOT_FOR_ENCODING and not name.endswith('_cache'))
    return [(name, vars(holder)[name]) for name in sorted(wanted) if _is_data(vars(holder)[name])]


def _sources(objects: list[object], plugins: list[str]) -> list[str]:
    files = set(plugins)
    for kind in (kind for each in objects for kind in type(each).__mro__):
        with contextlib.suppress(TypeError, OSError):  # built in, or typed into a notebook
            files.add(inspect.getsourcefile(kind) or '')
    return sorted(cache.file_digest(Path(file)) for file in files if Path(file).expanduser().is_file())


def of_template(template: Template, plugins: list[str]) -> list[object]:
    template._tokenize('a')  # leaves the tokenizer's own options in one state
    parts = [template, template.loss_scale, template.tokenizer]
    meta = _ADDRESS.sub('', repr(vars(template.template_meta)))
    return [_of_tokenizer(template.tokenizer), meta, _settings(template), _settings(parts[1]), _sources(parts, plugins)]
