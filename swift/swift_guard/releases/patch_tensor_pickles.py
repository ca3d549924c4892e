"""Let a tensor survive pickling, with torch 2.16 and megatron-core 0.17 or newer.

torch pickles a tensor's storage in its old format, and megatron-core makes every such pickle load with
`weights_only=True`. torch 2.16 refuses the old format in that mode. So `all_gather_object` fails on any tensor, and
with it every resume on several ranks.

We pickle storages in torch's zip format, which the restricted loader accepts. The restriction itself stays.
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
    buffer = io.BytesIO()
    torch.save(storage, buffer)
    return torch.storage._load_from_bytes, (buffer.getvalue(),)


@PATCH.after_import('megatron.core')
def pickle_as_zip(module: object) -> None:
    if torch.storage._load_from_bytes.__module__.startswith('megatron.'):
        for kind in (torch.storage.TypedStorage, torch.storage._StorageBase):
            setattr(kind, '__reduce__', _reduce_to_zip)  # noqa: B010  # mypy forbids assigning a method
