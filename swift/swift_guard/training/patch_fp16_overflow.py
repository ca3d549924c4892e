from swift_guard import SwiftGuardError
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events
from swift_guard.upstream import Original

PATCH = Patch(
    group='crashes',
    fault='In fp16, which an fp32 checkpoint gets by default, the first overflow of the loss scale ends the job as a '
    'NaN, though the scale is meant to back off.',
    retire_when='ms-swift leaves overflows to the loss scaler.',
    contract={'optimizer.step': 'In fp16 it is reached with gradients that are not finite, and skips the update.'},
    stops_job='The gradient is not finite in 50 steps in a row.',
    needs={'megatron.core.distributed:DistributedDataParallelConfig': 'check_for_nan_in_grad'},
)
MAX_SKIPPED_STEPS = 50  # the scale starts at 2^32 and is halved in each, so by then it is 1


@PATCH.acts(events.BUILD.after)
def leave_it_to_the_scaler(build: events.Build) -> None:
    for model in build.result:
        if build.args.fp16 and hasattr(model, 'ddp_config'):
            model.ddp_config.check_for_nan_in_grad = False


@PATCH.wraps('swift.megatron.utils.parallel_utils:reduce_max_stat_across_model_parallel_group')
def give_a_skipped_step_no_norm(original: Original[float], stat: float | None) -> float:
    return original(0.0 if stat is None else stat)


@PATCH.acts(events.STEP.after)
def end_if_no_scale_helps(step: events.Step) -> None:
    state = run_state.of(step.trainer)
    if not step.trainer.args.fp16 or step.updated_weights:
        state.overflows_in_a_row = 0
        return
    state.overflows_in_a_row += 1
    if state.overflows_in_a_row == 1 and is_rank_zero():
        logger.info(f'fp16 overflows in step {step.number}. Steps are skipped, with grad_norm 0, until the scale fits.')
    if state.overflows_in_a_row >= MAX_SKIPPED_STEPS:
        raise SwiftGuardError(
            f'The gradient is not finite in {MAX_SKIPPED_STEPS} steps in a row, even with no loss scaling, so '
            'nothing was learned in them. Train with --torch_dtype bfloat16.'
        )
