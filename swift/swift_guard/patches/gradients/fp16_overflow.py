from typing import Any

from swift_guard import SwiftGuardError
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, Arguments, Model, Original, Trainer

PATCH = Patch(
    group='crashes',
    fault='In fp16, which an fp32 checkpoint gets by default, the first overflow of the loss scale ends the job as a '
    'NaN, though the scale is meant to back off.',
    retire_when='ms-swift leaves overflows to the loss scaler.',
    stops_job='The gradient is not finite in 50 steps in a row.',
    needs={'megatron.core.distributed:DistributedDataParallelConfig': 'check_for_nan_in_grad'},
)
MAX_SKIPPED_STEPS = 50  # the scale starts at 2^32 and is halved in each, so by then it is 1


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:wrap_model')
def leave_it_to_the_scaler(original: Original[list[Model]], args: Arguments, *others: object, **kwargs: object) -> Any:
    models = original(args, *others, **kwargs)
    for model in models:
        if args.fp16 and hasattr(model, 'ddp_config'):
            model.ddp_config.check_for_nan_in_grad = False
    return models


@PATCH.wraps('swift.megatron.utils.parallel_utils:reduce_max_stat_across_model_parallel_group')
def give_a_skipped_step_no_norm(original: Original[float], stat: float | None) -> float:
    return original(0.0 if stat is None else stat)


@PATCH.wraps(f'{TRAINER}.train_step')
def end_if_no_scale_helps(original: Original[Any], self: Trainer, train_data_iterator: object) -> Any:
    result = original(self, train_data_iterator)
    if self.args.fp16:
        self.swift_guard_skipped = 0 if result[2] else getattr(self, 'swift_guard_skipped', 0) + 1
        if self.swift_guard_skipped == 1 and is_rank_zero():
            step = self.state.iteration + 1
            logger.info(f'fp16 overflows in step {step}. Steps are skipped, with grad_norm 0, until the scale fits.')
        if self.swift_guard_skipped >= MAX_SKIPPED_STEPS:
            raise SwiftGuardError(
                f'The gradient is not finite in {MAX_SKIPPED_STEPS} steps in a row, even with no loss scaling, so '
                'nothing was learned in them. Train with --torch_dtype bfloat16.'
            )
    return result
