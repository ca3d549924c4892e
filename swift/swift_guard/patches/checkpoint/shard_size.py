import re
from functools import partial

from swift_guard import SwiftGuardError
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


def _in_bytes(size: object) -> float:
    from transformers.utils.hub import convert_file_size_to_int

    try:
        number, unit = re.findall(r'^(\d+(?:\.\d+)?) ?([A-Za-z]*)$', str(size))[0]
        return float(number) * (convert_file_size_to_int(f'1{unit}') if unit else 1)
    except (IndexError, ValueError):
        raise SwiftGuardError(f'--max_shard_size {size} is not a size. Write it like 5GB or 2.5GB.') from None


@PATCH.wraps(f'{TRAINER}.train')
def pass_it_on(original: Original[None], self: Trainer, train_dataset: Dataset, val_dataset: Dataset) -> None:
    """Not at the save, so that a size that cannot be read costs no training."""
    if later_flag(self.args, 'bridge_backend') != 'mcore-bridge':
        return original(self, train_dataset, val_dataset)
    gigabytes = _in_bytes(self.args.max_shard_size) / 1e9  # as text, the bridge takes whole GB only
    with swapped(self.bridge, save_weights=partial(self.bridge.save_weights, max_shard_size=gigabytes)):
        original(self, train_dataset, val_dataset)
