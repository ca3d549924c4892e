"""JSON values in torch's rendezvous store."""

import json
from datetime import timedelta
from typing import Any


class Store:
    def __init__(self, raw: Any, prefix: str) -> None:
        self._raw = raw
        self._prefix = prefix

    @classmethod
    def of_job(cls, prefix: str) -> 'Store':
        import torch.distributed as dist

        raw = dist.distributed_c10d._get_default_store()
        while isinstance(raw, dist.PrefixStore):
            raw = raw.underlying_store
        return cls(raw, prefix)

    def reconnected(self, timeout: float) -> 'Store':
        """For a forked child, which must not share its parent's socket."""
        import torch.distributed as dist

        raw = self._raw
        if isinstance(raw, dist.TCPStore):
            raw = dist.TCPStore(raw.host, raw.port, is_master=False, timeout=timedelta(seconds=timeout))
        return Store(raw, self._prefix)

    def set(self, key: str, value: Any) -> None:
        self._raw.set(self._prefix + key, json.dumps(value))

    def set_once(self, key: str, value: Any) -> Any:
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
