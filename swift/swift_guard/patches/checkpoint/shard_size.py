from functools import partial

from swift_guard.patching import Patch, swapped
from swift_guard.upstream import TRAINER, Dataset, Original, Trainer, later_flag

PATCH = Patch(
    group='convenience',
    fault="Training's saves ignore `--max_shard_size`.",
    retire_when='ms-swift passes it on.',
    stops_job='`--max_shard_size` cannot be read.',
    swaps={'mcore_bridge.bridge.gpt_bridge:GPTBridge': 'save_weights'},
    needs={TRAINER: 'bridge'},
)


@PATCH.wraps(f'{TRAINER}.train')
def pass_it_on(original: Original[None], self: Trainer, train_dataset: Dataset, val_dataset: Dataset) -> None:
    """Not at the save, so that a size that cannot be read costs no training."""
    from transformers.utils.hub import convert_file_size_to_int

    if later_flag(self.args, 'bridge_backend') != 'mcore-bridge':
        return original(self, train_dataset, val_dataset)
    gigabytes = convert_file_size_to_int(self.args.max_shard_size) / 1e9  # as text, the bridge takes whole GB only
    with swapped(self.bridge, save_weights=partial(self.bridge.save_weights, max_shard_size=gigabytes)):
        original(self, train_dataset, val_dataset)
