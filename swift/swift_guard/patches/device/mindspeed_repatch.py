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
    # A wrapper that is hidden already lies under a plugin's, where it still runs.
    finder = installed_finder()
    wraps = finder.wraps_in_place() if finder else []
    original(megatron_args)
    if finder:
        finder.rewrap(wraps)
