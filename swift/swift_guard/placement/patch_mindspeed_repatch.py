"""mindspeed-repatch: put our wrappers back after MindSpeed has patched Megatron again.

Upstream: on an NPU, ms-swift calls MindSpeed's `repatch` once the job's arguments are known. MindSpeed then removes all
of its patches and applies them again.

Problem: MindSpeed assigns its own function to each target, whatever is there. Where one of our patches had wrapped that
function, the fix is lost without any message.

Fix: note which of our wrappers are in place before the call, and apply the displaced ones again after it.
"""

from swift_guard.patching import Patch
from swift_guard.patching.importer import installed_finder
from swift_guard.upstream import Original

PATCH = Patch(
    group='core',
    fault='MindSpeed applies its patches again when a job starts. That removes any fix around a function that '
    'MindSpeed replaces.',
    retire_when='No other patch wraps megatron-core.',
)


@PATCH.first_of().wraps(
    'swift.model.npu_patch.mindspeed:apply_mindspeed_patches',
    'swift.megatron.pipelines.train.sft:MegatronSft.__init__',  # before ms-swift 4.5, it calls MindSpeed itself
)
def restore_wrappers(original: Original[None], *args: object, **kwargs: object) -> None:
    finder = installed_finder()
    if finder is None:
        original(*args, **kwargs)
        return
    # A wrapper that is not in place even now lies under a plugin's wrapper. It still runs, so it is left alone.
    wraps = finder.wraps_in_place()
    original(*args, **kwargs)
    finder.rewrap(wraps)
