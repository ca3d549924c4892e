from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch
from swift_guard.patching.importer import installed_finder

PATCH = Patch(
    'mindspeed-repatch',
    fault='MindSpeed removes and reapplies its patches when a job starts, which drops any fix around a function '
    'that it replaces.',
    retire_when='No other patch wraps megatron-core.',
)


@PATCH.wraps('swift.model.npu_patch.mindspeed:apply_mindspeed_patches')
def wrap_again(original: Callable[..., None], megatron_args: Any) -> None:
    original(megatron_args)
    if finder := installed_finder():
        finder.rewrap()
