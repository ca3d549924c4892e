"""skip-non-finite: skip a step whose gradient is not finite, up to SWIFT_GUARD_SKIP_NON_FINITE times in a job.

Upstream: ms-swift's `wrap_model` turns on `check_for_nan_in_grad`. Megatron's `check_grads` then raises an error when
the norm of a rank's gradients is a NaN or an infinity.

Problem: one bad batch ends the job. A resume loads the same batch, and fails at the same step.

Fix: turn that check off during the step, so that the NaN reaches the global gradient norm, which is the same on all
ranks. If that norm is not finite, the optimizer skips the update, as it does after an overflow in fp16. The step's rows
are reported, and each checkpoint records the steps that were skipped so far.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from swift_guard import settings
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events, swapped
from swift_guard.run import completion, resume
from swift_guard.supervision.non_finite import Trail
from swift_guard.supervision.skipped_steps import report_skipped_step
from swift_guard.upstream import Arguments, Model, Optimizer, Trainer

PATCH = Patch(
    group='supervision',
    fault='A batch whose gradient is not finite ends the job, and every resume fails on the same batch.',
    retire_when='ms-swift can skip a step whose gradient is not finite.',
    contract={
        'optimizer.get_grad_norm': 'Within `train_step`, the method returns the norm that was computed before the '
        'update.'
    },
    stops_job='More steps have a gradient that is not finite than `SWIFT_GUARD_SKIP_NON_FINITE` allows.',
    changes_numbers='A step whose gradient is not finite is skipped.',
    setting=(settings.SKIP_NON_FINITE, 'N'),
    requires={
        'fp16-overflow': 'that patch lets the trainer log a skipped step, which has no gradient norm',
        'whole-checkpoints': "that patch's completion marker stores the list of skipped steps",
    },
    some_jobs_require={'nan-origin': "that patch finds a skipped step's samples"},
    swaps={
        'megatron.core.distributed:DistributedDataParallelConfig': 'check_for_nan_in_grad',
        'megatron.core.optimizer.optimizer:MegatronOptimizer': 'prepare_grads get_grad_norm',
    },
    needs={'swift.dataset.packing:PackingDataset': 'packed_idx'},
)


def _is_skipping_enabled(args: Arguments) -> bool:
    """Return whether this patch skips steps in this job. In fp16, the loss scaler already does."""
    return PATCH.turned_on() and not args.fp16


@PATCH.acts(events.READY.before, without_setting=True)
def prepare_run_state(ready: events.Ready) -> None:
    """Put into the run state the steps that earlier launches skipped, the dataset, and the MoE routers with a bias.

    This also runs while the setting is off, because the next checkpoint must still list those steps.
    """
    trainer = ready.trainer
    args = trainer.args
    if PATCH.turned_on() and args.fp16 and is_rank_zero():
        logger.warning(
            f'{settings.SKIP_NON_FINITE.as_set()} has no effect: in fp16, the loss scaler already skips a step whose '
            'gradient is not finite.'
        )

    earlier_steps = _read_skipped_steps(trainer)
    if _is_skipping_enabled(args):
        # All ranks must reach the limit together, but some nodes may not see the completion marker.
        earlier_steps = list(itertools.chain.from_iterable(all_gather_objects(earlier_steps)))

    state = run_state.of(trainer)
    state.skipped_steps = sorted(set(earlier_steps))
    state.train_dataset = ready.train_dataset
    state.biased_routers = _find_routers_with_bias(trainer.unwrapped_models)


def _read_skipped_steps(trainer: Trainer) -> list[int]:
    """Return the skipped steps that are listed in the completion marker of the checkpoint that was resumed."""
    resumed_step = trainer.state.iteration
    steps = []
    for _, folder, _ in resume.named_weights(trainer.args):
        if resumed_step > 0 and completion.step_of(folder) == resumed_step:
            marker = completion.marker(folder) or {}
            steps += marker.get('skipped_steps', [])
    return steps


def _find_routers_with_bias(models: list[Model]) -> list[Model]:
    routers = []
    for model in models:
        routers += [module for module in model.modules() if getattr(module, 'expert_bias', None) is not None]
    return routers


@PATCH.acts(events.STEP.during)
def skip_step_if_not_finite(step: events.Step) -> Iterator[None]:
    """Run the step, but skip its update and report it if the gradient is not finite.

    Raise instead if the job has already skipped as many steps as SWIFT_GUARD_SKIP_NON_FINITE allows.
    """
    trainer = step.trainer
    state = run_state.of(trainer)
    if not _is_skipping_enabled(trainer.args) or state.skipped_steps is None:
        yield
        return

    # An MoE router's bias is updated outside the optimizer, so a skipped step must restore it.
    saved_biases = [router.expert_bias.clone() for router in state.biased_routers]
    with _nan_check_disabled(trainer.wrapped_models), _updating_only_if_finite(trainer.optimizer) as grad_norms:
        yield
    if all(_is_finite(grad_norm) for grad_norm in grad_norms):
        return

    trail = state.trail or Trail()  # there is no trail without `nan-origin`
    limit = settings.SKIP_NON_FINITE.get()
    if len(state.skipped_steps) >= limit:
        extra_text = f' {settings.SKIP_NON_FINITE.name}={limit} allows no more steps to be skipped.'
        raise trail.make_error(step.number, extra_text)

    state.skipped_steps.append(step.number)
    for router, saved_bias in zip(state.biased_routers, saved_biases, strict=True):
        router.expert_bias.copy_(saved_bias)
    headline = (
        f'Step {step.number} is skipped ({len(state.skipped_steps)} of at most {limit}): its gradient is not finite.'
    )
    report_skipped_step(headline, step.number, trail, state.train_dataset, trainer.args.output_dir)


def _is_finite(grad_norm: Any) -> bool:
    return math.isfinite(grad_norm or 0)  # an optimizer may return None


@contextmanager
def _nan_check_disabled(models: list[Model]) -> Iterator[None]:
    """Turn off Megatron's NaN check during the block.

    The check is off only for one step at a time. If a plugin replaces `train_step`, this patch cannot skip steps, and
    the job still needs Megatron's check.
    """
    with ExitStack() as stack:
        for model in models:
            if hasattr(model, 'ddp_config'):
                stack.enter_context(swapped(model.ddp_config, check_for_nan_in_grad=False))
        yield


@contextmanager
def _updating_only_if_finite(optimizer: Optimizer) -> Iterator[list[Any]]:
    """Make the optimizer skip its update if the gradient norm is not finite.

    Yield a list that holds the norm once the optimizer has computed it. The norm is summed over all ranks, so they all
    make the same decision.
    """
    original_prepare_grads = optimizer.prepare_grads
    original_get_grad_norm = optimizer.get_grad_norm
    grad_norms: list[Any] = []

    def prepare_grads() -> bool:
        # The optimizer skips its update if this returns True, which normally means an overflow in fp16.
        found_overflow = original_prepare_grads()
        grad_norm = original_get_grad_norm()
        grad_norms[:] = [grad_norm]
        return found_overflow or not _is_finite(grad_norm)

    def get_grad_norm() -> Any:
        # The optimizer asks for the norm again, for clipping. Computing it twice would add a collective.
        return grad_norms[0]

    with swapped(optimizer, prepare_grads=prepare_grads, get_grad_norm=get_grad_norm):
        yield grad_norms
