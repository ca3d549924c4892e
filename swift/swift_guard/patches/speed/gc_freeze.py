import gc

from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, Dataset, Original, T, Trainer

PATCH = Patch(
    group='speed',
    fault='Python now and then walks all the objects of its libraries for garbage. Each rank does so in another step, '
    'and all wait for it.',
    retire_when='ms-swift sets its lasting objects aside.',
)


@PATCH.wraps(f'{TRAINER}.train_step')
def set_aside_what_lasts(original: Original[T], self: Trainer, train_data_iterator: object) -> T:
    """After the first step, which imports and compiles. Rollouts drop engines and batches that were there by then."""
    result = original(self, train_data_iterator)
    if not hasattr(self, 'swift_guard_frozen') and self.args.rlhf_type not in ('grpo', 'gkd'):
        self.swift_guard_frozen = True
        gc.collect()
        gc.freeze()
    return result


@PATCH.wraps(f'{TRAINER}.train')
def let_the_model_be_collected(
    original: Original[None], self: Trainer, train_dataset: Dataset, val_dataset: Dataset
) -> None:
    try:
        original(self, train_dataset, val_dataset)
    finally:
        if vars(self).pop('swift_guard_frozen', False):
            gc.unfreeze()
