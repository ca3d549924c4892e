import re
from collections.abc import Iterator
from functools import partial

from swift_guard import SwiftGuardError
from swift_guard.patching import Patch, events, swapped
from swift_guard.upstream import TRAINER, later_flag

PATCH = Patch(
    group='convenience',
    fault="Training's saves ignore `--max_shard_size`.",
    retire_when='ms-swift passes it on.',
    contract={'save_weights': "During a save, the bridge's method gets `max_shard_size`."},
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


@PATCH.acts(events.TRAIN.before)
def check_the_size(call: events.TrainerCall) -> None:
    """Refuse a size that cannot be read now, and not at the first save."""
    args = call.trainer.args
    if later_flag(args, 'bridge_backend') == 'mcore-bridge':
        _in_bytes(args.max_shard_size)


@PATCH.acts(events.SAVE.during)
def pass_it_on(call: events.TrainerCall) -> Iterator[None]:
    trainer = call.trainer
    if later_flag(trainer.args, 'bridge_backend') != 'mcore-bridge':
        yield
        return
    gigabytes = _in_bytes(trainer.args.max_shard_size) / 1e9  # as text, the bridge takes whole GB only
    with swapped(trainer.bridge, save_weights=partial(trainer.bridge.save_weights, max_shard_size=gigabytes)):
        yield
