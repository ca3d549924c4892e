"""JSON values and bytes in torch's rendezvous store."""

import json
from datetime import timedelta
from typing import Any

from swift_guard.upstream import dist

CHUNK_BYTES = 4 << 20  # the store refuses values over 8 MiB


class Store:
    def __init__(self, raw: Any, prefix: str) -> None:
        self._raw = raw
        self._prefix = prefix

    def reconnected(self, timeout: float) -> 'Store':
        """For a forked child, which must not share its parent's socket."""
        raw = self._raw
        if isinstance(raw, dist.TCPStore):
            raw = dist.TCPStore(raw.host, raw.port, is_master=False, timeout=timedelta(seconds=timeout))
        return Store(raw, self._prefix)

    def set(self, key: str, value: object) -> None:
        self._raw.set(self._prefix + key, json.dumps(value))

    def set_once(self, key: str, value: object) -> Any:
        """The first value that any rank gave for this key."""
        return json.loads(self._raw.compare_set(self._prefix + key, '', json.dumps(value)))

    def has(self, key: str) -> bool:
        return self._raw.check([self._prefix + key])

    def get(self, key: str) -> Any:
        """None if the key is not set. Never blocks."""
        return json.loads(self._raw.get(self._prefix + key)) if self.has(key) else None

    def get_many(self, keys: list[str]) -> list[Any]:
        return [json.loads(value) for value in self._raw.multi_get([self._prefix + key for key in keys])]

    def add(self, key: str, amount: int) -> int:
        return self._raw.add(self._prefix + key, amount)

    def delete(self, key: str) -> None:
        self._raw.delete_key(self._prefix + key)

    def put_bytes(self, key: str, data: bytes) -> None:
        """`key` itself is set last, so a reader can wait for it."""
        starts = range(0, len(data), CHUNK_BYTES)
        for index, start in enumerate(starts):
            self._raw.set(f'{self._prefix}{key}/{index}', data[start : start + CHUNK_BYTES])
        self.set(key, len(starts))

    def get_bytes(self, key: str) -> bytes:
        return b''.join(self._raw.get(f'{self._prefix}{key}/{index}') for index in range(self.get(key)))

    def drop_bytes(self, key: str) -> None:
        for index in range(self.get(key) or 0):
            self.delete(f'{key}/{index}')
