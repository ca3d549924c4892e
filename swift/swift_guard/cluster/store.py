"""JSON values and bytes in torch's rendezvous store."""

import json
from datetime import timedelta
from typing import Any

from swift_guard.upstream import dist

CHUNK_BYTES = 4 << 20  # the store refuses values over 8 MiB


class Store:
    def __init__(self, raw: Any, prefix: str) -> None:
        self.raw = raw
        self.prefix = prefix

    def reconnected(self, timeout: float) -> 'Store':
        """For a forked child, which must not share its parent's socket."""
        raw = self.raw
        if isinstance(raw, dist.TCPStore):
            raw = dist.TCPStore(raw.host, raw.port, is_master=False, timeout=timedelta(seconds=timeout))
        return Store(raw, self.prefix)

    def set(self, key: str, value: object) -> None:
        self.raw.set(self.prefix + key, json.dumps(value))

    def set_once(self, key: str, value: object) -> Any:
        """The first value that any rank gave for this key."""
        return json.loads(self.raw.compare_set(self.prefix + key, '', json.dumps(value)))

    def has(self, *keys: str) -> bool:
        """Whether all of these keys are set."""
        return self.raw.check([self.prefix + key for key in keys])

    def get(self, key: str) -> Any:
        """None if the key is not set. Never blocks."""
        return json.loads(self.raw.get(self.prefix + key)) if self.has(key) else None

    def get_many(self, keys: list[str]) -> list[Any]:
        return [json.loads(value) for value in self.raw.multi_get([self.prefix + key for key in keys])]

    def add(self, key: str, amount: int) -> int:
        return self.raw.add(self.prefix + key, amount)

    def delete(self, key: str) -> None:
        self.raw.delete_key(self.prefix + key)

    def put_bytes(self, key: str, data: bytes) -> None:
        """`key` itself is set last, so a reader can wait for it."""
        starts = range(0, len(data), CHUNK_BYTES)
        for index, start in enumerate(starts):
            self.raw.set(f'{self.prefix}{key}/{index}', data[start : start + CHUNK_BYTES])
        self.set(key, len(starts))

    def get_bytes(self, key: str) -> bytes:
        return b''.join(self.raw.get(f'{self.prefix}{key}/{index}') for index in range(self.get(key)))

    def drop_bytes(self, key: str) -> None:
        for index in range(self.get(key) or 0):
            self.delete(f'{key}/{index}')
