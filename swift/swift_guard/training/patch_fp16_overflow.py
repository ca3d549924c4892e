"""fp16-overflow: let the loss scaler skip a step that overflows, instead of ending the job.

Upstream: in fp16, Megatron multiplies the loss by a large scale, so that small gradients do not round to 0. If the
gradients overflow, the optimizer is meant to skip the step and halve the scale. But ms-swift's `wrap_model` always sets
`check_for_nan_in_grad`, which raises on any gradient that is not finite.

Problem: the scale starts at 2^32, so the first steps normally overflow. The job ends in step 1 with an error about a
NaN or an infinity. An fp32 checkpoint trains in fp16 by default, so a user can get this without asking for fp16.

Fix: switch that check off in fp16, and log a skipped step's gradient norm as 0. End the job only if so many steps in a
row are skipped that the scale cannot be the cause.
"""

from swift_guard import SwiftGuardError
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events
from swift_guard.upstream import Original

PATCH = Patch(
    group='crashes',
    fault='In fp16, the first gradient overflow ends the job with a NaN error, although the loss scaler should lower '
    'its scale and go on. An fp32 checkpoint trains in fp16 by default.',
    retire_when='ms-swift leaves overflows to the loss scaler.',
    contract={'optimizer.step': 'In fp16 the method can get gradients that are not finite, and then skips the update.'},
    stops_job='The gradient is not finite in 50 steps in a row.',
    needs={'megatron.core.distributed:DistributedDataParallelConfig': 'check_for_nan_in_grad'},
)

# The scale starts at 2^32 and is halved in each skipped step, so it has reached 1 after this many steps.
MAX_SKIPPED_STEPS = 50


@PATCH.acts(events.BUILD.after)
def disable_nan_check(build: events.Build) -> None:
    for model in build.result:
        if build.args.fp16 and hasattr(model, 'ddp_config'):
            model.ddp_config.check_for_nan_in_grad = False


@PATCH.wraps('swift.megatron.utils.parallel_utils:reduce_max_stat_across_model_parallel_group')
def report_missing_norm_as_zero(original: Original[float], stat: float | None) -> float:
    """Replace a skipped step's gradient norm, which is None, with a number that upstream can put in a tensor."""
    if stat is None:
        stat = 0.0
    return original(stat)


@PATCH.acts(events.STEP.after)
def count_skipped_steps(step: events.Step) -> None:
    """Log the first skipped step of a series, and raise if the series gets too long."""
    state = run_state.of(step.trainer)
    if not step.trainer.args.fp16 or step.updated_weights:
        state.overflows_in_a_row = 0
        return

    state.overflows_in_a_row += 1
    if state.overflows_in_a_row == 1 and is_rank_zero():
        logger.info(
            f'The fp16 gradients overflowed in step {step.number}. Steps are skipped, and log a grad_norm of 0, until '
            'the loss scale is low enough. This is normal at the start of training.'
        )
    if state.overflows_in_a_row >= MAX_SKIPPED_STEPS:
        raise SwiftGuardError(
            f'The gradient was not finite in {MAX_SKIPPED_STEPS} steps in a row, so these steps did not update the '
            'weights. The fp16 loss scale is unlikely to be the cause. Train with --torch_dtype bfloat16.'
        )
