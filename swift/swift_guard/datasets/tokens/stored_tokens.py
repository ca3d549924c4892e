"""The lazy dataset that returns stored tokens. This module imports ms-swift, so import it only inside a function."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import msgspec
from swift.dataset import LazyLLMDataset

from swift_guard.datasets.tokens.encoder import TOKENS, for_template, has_media
from swift_guard.upstream import Dataset, Row, Table, Template


def _encode_cleaned(encode: Callable[..., object], row: Row, **options: object) -> object:
    """Encode a row without the columns that swift-guard has added.

    This is a top-level function because spawned workers pickle the dataset, and a closure cannot be pickled.
    """
    return encode(for_template(row), **options)


class StoredTokens(LazyLLMDataset):
    """Upstream's lazy dataset, which here returns a row's stored tokens and encodes only the rows that have none."""

    def __init__(self, dataset: Dataset, encode_func: Any, template: Template | None = None, **options: object) -> None:
        super().__init__(dataset, partial(_encode_cleaned, encode_func), **options)
        self._template = template or encode_func.__self__
        self._settings_when_stored = self._template_settings()

    def _template_settings(self) -> tuple[object, ...]:
        """Return the template's settings that the stored tokens depend on, which a trainer or callback may change."""
        return self._template.mode, self._template.max_length, self._template.truncation_strategy

    @cached_property
    def _token_column(self) -> Table:
        """Return the Arrow column of stored tokens, or None if it cannot be used.

        Reading a row through `datasets` takes longer than decoding its tokens, so the column is read directly.
        """
        if TOKENS not in self.dataset.column_names:
            return None
        if self.dataset._indices is not None:  # the dataset's order is not the order of its Arrow table
            return None
        return self.dataset.data.column(TOKENS)

    def stores_every_sample(self) -> bool:
        """Return whether each row that can be encoded has stored tokens, and so gives the same sample at each fetch."""
        if self._token_column is None or self._template_settings() != self._settings_when_stored:
            return False
        for index in self._token_column.is_null().to_numpy().nonzero()[0]:
            row = self.dataset[int(index)]
            # A row without lengths or media has failed to encode. Upstream fetches another row in its place.
            if row['lengths'] or has_media(row):
                return False
        return True

    def __getstate__(self) -> Row:
        """Leave the cached column out of a pickle, which would otherwise contain all tokens."""
        return {name: value for name, value in vars(self).items() if name != '_token_column'}

    def stored_sample(self, index: int) -> Row | None:
        """Return the sample at `index` if its tokens are stored and valid, or None. Balancing reads prefixes here."""
        if self._token_column is None or self._template_settings() != self._settings_when_stored:
            return None
        serialised = self._token_column[index]
        if not serialised.is_valid:
            return None
        return msgspec.msgpack.decode(serialised.as_buffer())

    def __getitem__(self, index: int | str) -> object:
        """Return the sample at `index`. As in upstream, a string selects a column."""
        if not isinstance(index, str):
            sample = self.stored_sample(index)
            if sample is not None:
                return sample
        return super().__getitem__(index)
