"""Skip a step whose gradient is not finite, up to SWIFT_GUARD_SKIP_NON_FINITE times in a job.

Megatron ends the job at such a step, and every resume runs into the same batch.

We let the NaN reach the global gradient norm, on which all ranks agree. The optimizer then skips the update, as it does
after an overflow in fp16.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from swift_guard import settings
from swift_guard.cluster.barrier import gathered
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import origins, run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events, swapped
from swift_guard.run import completion, resume
from swift_guard.supervision import skipped_steps
from swift_guard.supervision.non_finite import Trail
from swift_guard.upstream import Arguments, Model, Optimizer

PATCH = Patch(
    group='supervision',
    fault='A batch whose gradient is not finite ends the job, and every resume runs into the same batch.',
    retire_when='ms-swift can skip such a step.',
    contract={'optimizer.get_grad_norm': 'Within `train_step`, it returns the norm that was taken before the update.'},
    stops_job='More steps are not finite than the setting allows.',
    changes_numbers='A step whose gradient is not finite is skipped.',
    setting=(settings.SKIP_NON_FINITE, 'N'),
    requires={
        'fp16-overflow': 'it lets a step have no gradient norm',
        'whole-checkpoints': 'its mark in a checkpoint holds the count',
    },
    some_jobs_require={'nan-origin': "it finds a skipped step's samples"},
    swaps={
        'megatron.core.distributed:DistributedDataParallelConfig': 'check_for_nan_in_grad',
        'megatron.core.optimizer.optimizer:MegatronOptimizer': 'prepare_grads get_grad_norm',
    },
    needs={'swift.dataset.packing:PackingDataset': 'packed_idx'},
)


def _applies(args: Arguments) -> bool:
    """In fp16 the loss scaler skips."""
    return PATCH.turned_on() and not args.fp16


@PATCH.acts(events.READY.before, without_setting=True)
def remember_the_count(ready: events.Ready) -> None:
    """Read the earlier launches' skipped steps. Even with the setting off, the next checkpoint must have them."""
    trainer = ready.trainer
    args = trainer.args
    if PATCH.turned_on() and args.fp16 and is_rank_zero():
        logger.warning(f'{settings.SKIP_NON_FINITE.as_set()} has no effect: in fp16 the loss scaler skips such steps.')
    steps = []
    for _, folder, _ in resume.named_weights(args):
        if 0 < trainer.state.iteration == completion.step_of(folder):
            steps += (completion.marker(folder) or {}).get('skipped_steps', [])
    if _applies(args):  # some nodes may not see the completion marker
        steps = [step for of_a_rank in gathered(steps) for step in of_a_rank]
    state = run_state.of(trainer)
    state.skipped_steps = sorted(set(steps))
    state.train_dataset = ready.train_dataset
    modules = (module for model in trainer.unwrapped_models for module in model.modules())
    state.biased_routers = [module for module in modules if getattr(module, 'expert_bias', None) is not None]


@contextmanager
def _letting_a_nan_reach_the_norm(models: list[Model]) -> Iterator[None]:
    """Turn Megatron's check off for this step only. A plugin's own `train_step` skips nothing, and needs the check."""
    with ExitStack() as stack:
        for model in models:
            if hasattr(model, 'ddp_config'):
                stack.enter_context(swapped(model.ddp_config, check_for_nan_in_grad=False))
        yield


@contextmanager
def _stepping_only_if_finite(optimizer: Optimizer) -> Iterator[list[Any]]:
    """The norm is summed over all ranks, so they agree. An optimizer skips as it does for an overflow in fp16."""
    prepare, measure = optimizer.prepare_grads, optimizer.get_grad_norm
    norm: list[Any] = []

    def prepare_and_judge() -> bool:
        overflow = prepare()
        norm[:] = [measure()]
        return overflow or not math.isfinite(norm[0] or 0)

    with swapped(optimizer, prepare_grads=prepare_and_judge, get_grad_norm=lambda: norm[0]):
        yield norm


@PATCH.acts(events.STEP.during)
def skip_it(step: events.Step) -> Iterator[None]:
    trainer = step.trainer
    state = run_state.of(trainer)
    if not _applies(trainer.args) or state.skipped_steps is None:
        yield
        return
    # A router's bias is updated outside the optimizer, so it must be put back.
    biases = [router.expert_bias.clone() for router in state.biased_routers]
    with _letting_a_nan_reach_the_norm(trainer.wrapped_models), _stepping_only_if_finite(trainer.optimizer) as norm:
        yield
    if all(math.isfinite(each or 0) for each in norm):
        return
    trail = state.trail or Trail()
    limit = settings.SKIP_NON_FINITE.get()
    if len(state.skipped_steps) >= limit:
        addition = f' {settings.SKIP_NON_FINITE.name}={limit} allows no more steps to be skipped.'
        raise trail.explanation(step.number, addition)
    state.skipped_steps.append(step.number)
    for router, bias in zip(state.biased_routers, biases, strict=True):
        router.expert_bias.copy_(bias)
    count = f'{len(state.skipped_steps)} of at most {limit}'
    headline = f'Step {step.number} is skipped ({count}): its gradient is not finite.'
    origins_of = partial(origins.of, state.train_dataset)
    skipped_steps.announce(headline, step.number, trail, origins_of, origins.in_words, trainer.args.output_dir)
