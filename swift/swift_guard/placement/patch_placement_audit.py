"""placement-audit: name each tensor that is on the wrong device, before the first step.

Upstream: starts training without checking where the models' parameters and buffers are.

Problem: a misplaced tensor, such as one that a plugin has created, fails in the first step with "found at least two
devices". That error names neither the tensor nor the rank, and the other ranks wait for the failed one.

Fix: check the policy and the reference on every rank, and stop all ranks with one list of the misplaced tensors.
"""

from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.cluster.identity import rank_name
from swift_guard.device import get_device
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch
from swift_guard.placement.audit import misplaced_tensors
from swift_guard.upstream import ROLLOUT_METHODS, TRAINING_STARTS, Original, Trainer, later_flag

PATCH = Patch(
    group='core',
    fault='A tensor on the wrong device fails in the first step with "found at least two devices". That error names '
    'neither the tensor nor the rank.',
    report='https://github.com/modelscope/ms-swift/issues/8459',
    retire_when='ms-swift checks placement before training.',
    stops_job='A weight or buffer is on the wrong device before step 1.',
)

MAX_LISTED = 10  # tensors in the error message


def _misplaced_on_this_rank(trainer: Trainer) -> list[str]:
    """Return one line for each misplaced tensor of this rank's policy and reference."""
    args = trainer.args
    # GRPO and GKD can move the models to the CPU while they generate responses.
    offloaded = args.offload_model and args.rlhf_type in ROLLOUT_METHODS

    models_by_role = {}
    if not later_flag(args, 'use_megatron_fsdp'):  # Megatron-FSDP manages the storage of the policy's tensors itself
        models_by_role['policy'] = trainer.unwrapped_models
    models_by_role['reference'] = getattr(trainer, 'ref_models', [])

    lines = []
    for role, models in models_by_role.items():
        for model in models:
            for description in misplaced_tensors(model, offloaded):
                lines.append(f'{rank_name()}: the {role} tensor {description}, not {get_device()}')
    return lines


@PATCH.first_of().wraps(*TRAINING_STARTS)
def audit_before_training(original: Original[None], self: Trainer, *args: object, **kwargs: object) -> None:
    """Raise on every rank if any rank has a misplaced tensor, so that no rank is left waiting."""
    own_lines = _misplaced_on_this_rank(self)
    total = 0
    all_lines = []
    for count, lines in all_gather_objects((len(own_lines), own_lines[:MAX_LISTED])):
        total += count
        all_lines += lines
    if total:
        listing = '\n'.join(f'  {line}' for line in all_lines[:MAX_LISTED])
        raise SwiftGuardError(
            f'Tensors on the wrong device: {total}.\n{listing}\n'
            'If your own code creates these tensors, create them with device=swift_guard.get_device(). '
            f'If they are meant to be where they are, set SWIFT_GUARD_DISABLE={PATCH.name} to skip this check.'
        )
    original(self, *args, **kwargs)
