"""shard-size: make the saves during training respect `--max_shard_size`.

Upstream: `BaseMegatronTrainer.save_checkpoint` calls the bridge's `save_weights` without `max_shard_size`.

Problem: the safetensors files always have the bridge's default size, whatever the flag says.

Fix: pass the flag's value on during each save. Check at the start of training that the value can be parsed.
"""

import contextlib
import re
from collections.abc import Iterator
from functools import partial

from swift_guard import SwiftGuardError
from swift_guard.patching import Patch, events, swapped
from swift_guard.upstream import BRIDGE, TRAINER, later_flag

PATCH = Patch(
    group='convenience',
    fault='The saves during training ignore `--max_shard_size`.',
    retire_when='ms-swift passes the flag on to the bridge.',
    contract={'save_weights': "During a save, the bridge's method gets `max_shard_size`."},
    stops_job='`--max_shard_size` is not a valid size.',
    swaps={BRIDGE: 'save_weights'},
    needs={TRAINER: 'bridge'},
)

_NUMBER_AND_UNIT = re.compile(r'(\d+(?:\.\d+)?) ?([A-Za-z]*)$')
_BYTES_PER_GB = 1e9  # The bridge uses decimal gigabytes.


def _parse_size(size: object) -> float:
    """Return the number of bytes in a size such as `5GB`, `2.5GB` or `1000`. Raise if it is not a size."""
    from transformers.utils.hub import convert_file_size_to_int

    match = _NUMBER_AND_UNIT.match(str(size))
    if match:
        number, unit = match.groups()
        if not unit:
            return float(number)
        with contextlib.suppress(ValueError):  # transformers raises this for a unit that it does not know.
            return float(number) * convert_file_size_to_int(f'1{unit}')
    raise SwiftGuardError(f'--max_shard_size {size} is not a size. Write it like 5GB or 2.5GB.')


@PATCH.acts(events.TRAIN.before)
def check_shard_size(call: events.TrainerCall) -> None:
    """Refuse an invalid size now, and not at the first save."""
    args = call.trainer.args
    if later_flag(args, 'bridge_backend') == 'mcore-bridge':
        _parse_size(args.max_shard_size)


@PATCH.acts(events.SAVE.during)
def pass_shard_size(call: events.TrainerCall) -> Iterator[None]:
    """During a save, add `max_shard_size` to each call of the bridge's `save_weights`."""
    trainer = call.trainer
    if later_flag(trainer.args, 'bridge_backend') != 'mcore-bridge':
        yield
        return

    # Pass a number of gigabytes, because the bridge can parse only a text that is a whole number followed by GB.
    gigabytes = _parse_size(trainer.args.max_shard_size) / _BYTES_PER_GB
    with swapped(trainer.bridge, save_weights=partial(trainer.bridge.save_weights, max_shard_size=gigabytes)):
        yield
