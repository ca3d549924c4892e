from swift_guard.patching import Patch
from swift_guard.patching.importer import installed_finder
from swift_guard.upstream import Original

PATCH = Patch(
    fault='MindSpeed removes and reapplies its patches when a job starts, which drops any fix around a function '
    'that it replaces.',
    retire_when='No other patch wraps megatron-core.',
)


@PATCH.wraps('swift.model.npu_patch.mindspeed:apply_mindspeed_patches')
def wrap_again(original: Original[None], megatron_args: object) -> None:
    # A wrapper that is hidden already lies under a plugin's, where it still runs.
    finder = installed_finder()
    wraps = finder.wraps_in_place() if finder else []
    original(megatron_args)
    if finder:
        finder.rewrap(wraps)
