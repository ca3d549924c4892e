from collections.abc import Callable
from typing import Any

from swift_guard.cluster.identity import rank_name
from swift_guard.device.accelerator import get_device
from swift_guard.device.audit import stray_tensors
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch

PATCH = Patch(
    'placement-audit',
    fault='A tensor on the wrong device fails in the first step as "found at least two devices", with no name or rank.',
    report='https://github.com/modelscope/ms-swift/issues/8459',
    retire_when='ms-swift checks placement before training.',
)

MAX_LISTED = 10


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer.setup_model_training')
def audit(original: Callable[..., None], self: Any) -> None:
    import torch.distributed as dist

    args = self.args
    offloaded = args.offload_model and args.rlhf_type in ('grpo', 'gkd')
    # Megatron-FSDP keeps the policy's storage itself.
    roles = {
        'policy': [] if args.use_megatron_fsdp else self.unwrapped_models,
        'reference': getattr(self, 'ref_models', []),
    }
    strays = [
        f'{rank_name()}: the {role} tensor {stray}, not {get_device()}'
        for role, models in roles.items()
        for model in models
        for stray in stray_tensors(model, offloaded)
    ]
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, (len(strays), strays[:MAX_LISTED]))
    if total := sum(count for count, _ in gathered):
        listed = '\n'.join([f'  {line}' for _, lines in gathered for line in lines][:MAX_LISTED])
        raise SwiftGuardError(
            f'Tensors on the wrong device: {total}.\n{listed}\nCreate them on swift_guard.get_device(). '
            f'If they are meant to be there, set SWIFT_GUARD_DISABLE={PATCH.name}.'
        )
    original(self)
