"""Read and write JSON values and bytes in torch's rendezvous store.

The store is a key-value server that runs on node 0, in torchrun or in rank 0. If the connection to it is lost, every
method raises a RuntimeError from torch. If its host loses power, a call can block forever: link.py adds a time limit.
"""

import json
from datetime import timedelta
from typing import Any

from swift_guard.upstream import dist

CHUNK_BYTES = 4 << 20  # 4 MiB. torch's store refuses values over 8 MiB


class Store:
    """The keys of a torch store that start with `prefix`. `raw` is the torch store itself."""

    def __init__(self, raw: Any, prefix: str) -> None:
        self.raw = raw
        self.prefix = prefix

    def reconnected(self, timeout: float) -> 'Store':
        """Return a Store with the same prefix, which uses a new connection.

        A forked child needs this. If it shared its parent's socket, each process could read the other's replies.
        """
        raw = self.raw
        if isinstance(raw, dist.TCPStore):
            raw = dist.TCPStore(raw.host, raw.port, is_master=False, timeout=timedelta(seconds=timeout))
        return Store(raw, self.prefix)

    # JSON values.

    def set(self, key: str, value: object) -> None:
        self.raw.set(self.prefix + key, json.dumps(value))

    def set_once(self, key: str, value: object) -> Any:
        """Set the key unless it is already set, and return the value that it holds afterwards.

        The operation is atomic. If several ranks call it at once, they all get the first rank's value.
        """
        # For torch, an expected value of '' means that the key must not exist yet.
        stored = self.raw.compare_set(self.prefix + key, '', json.dumps(value))
        return json.loads(stored)

    def has(self, *keys: str) -> bool:
        """Return whether all of these keys are set."""
        return self.raw.check([self.prefix + key for key in keys])

    def get(self, key: str) -> Any:
        """Return the key's value, or None if the key is not set."""
        if not self.has(key):  # torch's own `get` would wait for the key
            return None
        return json.loads(self.raw.get(self.prefix + key))

    def get_many(self, keys: list[str]) -> list[Any]:
        """Return the values of these keys. Unlike `get`, this waits for keys that are not set."""
        values = self.raw.multi_get([self.prefix + key for key in keys])
        return [json.loads(value) for value in values]

    def delete(self, key: str) -> None:
        self.raw.delete_key(self.prefix + key)

    # Counters, which start at 0.

    def add(self, key: str, amount: int) -> int:
        """Add to a counter atomically, and return its new value."""
        return self.raw.add(self.prefix + key, amount)

    def count(self, key: str) -> int:
        """Return a counter's value."""
        return self.add(key, 0)

    # Bytes of any length. The chunks are in `key/0`, `key/1` and so on, and `key` holds the number of chunks.

    def put_bytes(self, key: str, data: bytes) -> None:
        """Store bytes of any length under `key`, split into chunks of CHUNK_BYTES."""
        offsets = range(0, len(data), CHUNK_BYTES)
        for index, offset in enumerate(offsets):
            self.raw.set(f'{self.prefix}{key}/{index}', data[offset : offset + CHUNK_BYTES])
        # Set `key` last, so that a reader who waits for it finds every chunk.
        self.set(key, len(offsets))

    def get_bytes(self, key: str) -> bytes:
        """Return the data from `put_bytes`. The caller must first wait until `key` is set."""
        chunk_count = self.get(key)
        return b''.join(self.raw.get(f'{self.prefix}{key}/{index}') for index in range(chunk_count))

    def drop_bytes(self, key: str) -> None:
        """Delete the data from `put_bytes`, to free the store's memory. All readers must have finished."""
        chunk_count = self.get(key) or 0
        for index in range(chunk_count):
            self.delete(f'{key}/{index}')
