"""Upstream's lazy dataset, answering from stored tokens where a row has them. Importing this imports upstream."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import msgspec
from swift.dataset import LazyLLMDataset

from swift_guard.datasets.tokens.encoder import TOKENS, cleaned
from swift_guard.upstream import Dataset, Row, Table, Template


def _encode_cleaned(encode: Callable[..., object], row: Row, **options: object) -> object:
    return encode(cleaned(row), **options)


class StoredTokens(LazyLLMDataset):
    def __init__(self, dataset: Dataset, encode_func: Any, template: Template | None = None, **options: object) -> None:
        super().__init__(dataset, partial(_encode_cleaned, encode_func), **options)
        self._template = template or encode_func.__self__
        self._stored_under = self._settings()

    def _settings(self) -> tuple[object, ...]:
        """What a trainer or a callback might change."""
        return self._template.mode, self._template.max_length, self._template.truncation_strategy

    @cached_property
    def _column(self) -> Table:
        """Straight from Arrow: a row from `datasets` takes longer than its tokens do."""
        usable = TOKENS in self.dataset.column_names and self.dataset._indices is None
        return self.dataset.data.column(TOKENS) if usable else None

    def __getstate__(self) -> Row:
        return {name: value for name, value in vars(self).items() if name != '_column'}

    def __getitem__(self, index: int | str) -> object:
        if not isinstance(index, str) and self._column is not None and self._settings() == self._stored_under:
            packed = self._column[index]
            if packed.is_valid:
                return msgspec.msgpack.decode(packed.as_buffer())
        return super().__getitem__(index)
