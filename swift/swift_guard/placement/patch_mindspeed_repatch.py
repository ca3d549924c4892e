from swift_guard.patching import Patch
from swift_guard.patching.importer import installed_finder
from swift_guard.upstream import Original

PATCH = Patch(
    group='core',
    fault='MindSpeed removes and reapplies its patches when a job starts, which drops any fix around a function '
    'that it replaces.',
    retire_when='No other patch wraps megatron-core.',
)


@PATCH.first_of().wraps(
    'swift.model.npu_patch.mindspeed:apply_mindspeed_patches',
    'swift.megatron.pipelines.train.sft:MegatronSft.__init__',  # before ms-swift 4.5, it calls MindSpeed itself
)
def wrap_again(original: Original[None], *args: object, **kwargs: object) -> None:
    # A wrapper that is hidden already lies under a plugin's, where it still runs.
    finder = installed_finder()
    wraps = finder.wraps_in_place() if finder else []
    original(*args, **kwargs)
    if finder:
        finder.rewrap(wraps)
