"""tensor-pickles: let pickled tensors load again, with torch 2.16 and megatron-core 0.17 or newer.

Upstream: torch pickles a tensor's storage in its legacy format. megatron-core replaces the function that loads such
pickles, `torch.storage._load_from_bytes`, with `safe_load_from_bytes`, which passes `weights_only=True`.

Problem: torch 2.16 refuses the legacy format in that mode. So `all_gather_object` fails on any tensor, and every resume
on several ranks stops with "Cannot use `weights_only=True` with a checkpoint that is not in the zipfile format".

Fix: pickle storages in torch's zip format, which the restricted loader accepts. The loader stays restricted.
"""

import io
from typing import Any

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import torch

PATCH = Patch(
    group='core',
    fault='With torch 2.16 and megatron-core 0.17 or newer, a resume on several ranks fails: "Cannot use '
    '`weights_only=True` with a checkpoint that is not in the zipfile format".',
    retire_when="megatron-core's loader accepts what torch pickles.",
    versions=Versions('torch', '2.16'),
    swaps={'torch.storage:TypedStorage': '__reduce__', 'torch.storage:_StorageBase': '__reduce__'},
    needs={'torch.storage': '_load_from_bytes'},
)


def _reduce_to_zip(storage: object) -> tuple[Any, tuple[bytes]]:
    """Pickle a storage as torch's own `__reduce__` does, but in the zip format."""
    buffer = io.BytesIO()
    torch.save(storage, buffer)
    return torch.storage._load_from_bytes, (buffer.getvalue(),)


@PATCH.after_import('megatron.core')
def pickle_storages_as_zip(module: object) -> None:
    """Change how storages are pickled, if this megatron-core has installed its restricted loader."""
    loader_is_restricted = torch.storage._load_from_bytes.__module__.startswith('megatron.')
    if not loader_is_restricted:
        return
    for storage_class in (torch.storage.TypedStorage, torch.storage._StorageBase):
        setattr(storage_class, '__reduce__', _reduce_to_zip)  # noqa: B010  # mypy forbids assigning a method
