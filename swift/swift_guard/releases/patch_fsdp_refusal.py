"""Refuse `--use_megatron_fsdp` where ms-swift cannot use the installed Megatron-FSDP.

From megatron-core 0.20 on, `FullyShardedDataParallel` is a function. ms-swift 4.6 uses it as a class, so the job fails
with "isinstance() arg 2 must be a type" after it has loaded the model. We say so before that, with the remedy.
"""

from swift_guard import SwiftGuardError
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import TRAINER, Original, Trainer, swift

PATCH = Patch(
    group='convenience',
    fault='With megatron-core 0.20 or newer, `--use_megatron_fsdp true` fails on an `isinstance` call once the model '
    'is loaded. This patch refuses the flag, and names the remedy.',
    retire_when="ms-swift uses Megatron's new FSDP classes.",
    stops_job='`--use_megatron_fsdp true` is given, and would fail.',
    versions=Versions('megatron-core', '0.20'),
    needs={'swift.megatron.trainers.base': 'megatron_FSDP'},
)


@PATCH.wraps(f'{TRAINER}.prepare_model')
def refuse(original: Original[None], self: Trainer) -> None:
    if self.args.use_megatron_fsdp and not isinstance(swift.megatron.trainers.base.megatron_FSDP, (type, tuple)):
        raise SwiftGuardError(
            '--use_megatron_fsdp true does not work with this ms-swift and megatron-core. Leave the flag out, or run '
            "`pip install 'megatron-core<0.20'`."
        )
    original(self)
