from swift_guard.cluster.barrier import gathered
from swift_guard.cluster.identity import rank_name
from swift_guard.device import get_device
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch
from swift_guard.placement.audit import stray_tensors
from swift_guard.upstream import ROLLOUT_METHODS, TRAINING_STARTS, Original, Trainer, later_flag

PATCH = Patch(
    group='core',
    fault='A tensor on the wrong device fails in the first step as "found at least two devices", with no name or rank.',
    report='https://github.com/modelscope/ms-swift/issues/8459',
    retire_when='ms-swift checks placement before training.',
    stops_job='A weight or buffer is on the wrong device before step 1.',
)

MAX_LISTED = 10


@PATCH.first_of().wraps(*TRAINING_STARTS)
def audit(original: Original[None], self: Trainer, *datasets: object, **named: object) -> None:
    args = self.args
    offloaded = args.offload_model and args.rlhf_type in ROLLOUT_METHODS
    # Megatron-FSDP keeps the policy's storage itself.
    roles = {'policy': [] if later_flag(args, 'use_megatron_fsdp') else self.unwrapped_models}
    roles['reference'] = getattr(self, 'ref_models', [])
    strays = [
        f'{rank_name()}: the {role} tensor {stray}, not {get_device()}'
        for role, models in roles.items()
        for model in models
        for stray in stray_tensors(model, offloaded)
    ]
    found = gathered((len(strays), strays[:MAX_LISTED]))
    if total := sum(count for count, _ in found):
        listed = '\n'.join([f'  {line}' for _, lines in found for line in lines][:MAX_LISTED])
        raise SwiftGuardError(
            f'Tensors on the wrong device: {total}.\n{listed}\nCreate them on swift_guard.get_device(). '
            f'If they are meant to be there, set SWIFT_GUARD_DISABLE={PATCH.name}.'
        )
    original(self, *datasets, **named)
