"""fsdp-refusal: refuse `--use_megatron_fsdp true` where ms-swift cannot use the installed Megatron-FSDP.

Upstream: ms-swift 4.6's trainer imports Megatron's `FullyShardedDataParallel` as `megatron_FSDP`, and passes it to
`isinstance` when training starts.

Problem: from megatron-core 0.20 on, `FullyShardedDataParallel` is a function and not a class. The job fails with
"isinstance() arg 2 must be a type", but only after it has loaded the model.

Fix: stop the job before the model is built, with a message that names the remedy.
"""

from swift_guard import SwiftGuardError
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import TRAINER, Original, Trainer, swift

PATCH = Patch(
    group='convenience',
    fault='With megatron-core 0.20 or newer, `--use_megatron_fsdp true` fails on an `isinstance` call once the model '
    'is loaded. This patch refuses the flag, and names the remedy.',
    retire_when="ms-swift uses Megatron's new FSDP classes.",
    stops_job='`--use_megatron_fsdp true` is given, and ms-swift cannot use the installed Megatron-FSDP.',
    versions=Versions('megatron-core', '0.20'),
    needs={'swift.megatron.trainers.base': 'megatron_FSDP'},
)


@PATCH.wraps(f'{TRAINER}.prepare_model')
def refuse_megatron_fsdp(original: Original[None], self: Trainer) -> None:
    """Raise before the model is built if the job uses Megatron-FSDP and ms-swift's `isinstance` call would fail."""
    if self.args.use_megatron_fsdp and not _isinstance_accepts(swift.megatron.trainers.base.megatron_FSDP):
        raise SwiftGuardError(
            '--use_megatron_fsdp true does not work with the installed ms-swift and megatron-core, because ms-swift '
            "expects Megatron's FullyShardedDataParallel to be a class. "
            "Leave the flag out, or run `pip install 'megatron-core<0.20'`."
        )
    original(self)


def _isinstance_accepts(second_argument: object) -> bool:
    return isinstance(second_argument, (type, tuple))
