import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from swift_guard import settings
from swift_guard.checkpoint import completion, resume
from swift_guard.cluster.barrier import gathered
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.data import origins
from swift_guard.log import logger
from swift_guard.patches.checkpoint import whole_checkpoints
from swift_guard.patches.gradients import fp16_overflow
from swift_guard.patching import Patch, swapped
from swift_guard.supervise import rank_monitor, samples, skipped_steps
from swift_guard.supervise.non_finite import Trail
from swift_guard.upstream import TRAINER, Arguments, Batch, Dataset, Model, Optimizer, Original, T, Trainer

PATCH = Patch(
    group='supervision',
    fault='A batch whose gradient is not finite ends the job, and every resume runs into the same batch.',
    retire_when='ms-swift can skip such a step.',
    stops_job='More steps are not finite than the setting allows.',
    changes_numbers='A step whose gradient is not finite is skipped.',
    setting=(settings.SKIP_NON_FINITE, 'N'),
    requires={
        fp16_overflow.PATCH: 'it lets a step have no gradient norm',
        whole_checkpoints.PATCH: 'its mark in a checkpoint holds the count',
    },
    swaps={
        TRAINER: 'forward_step',
        'megatron.core.optimizer.optimizer:MegatronOptimizer': 'prepare_grads get_grad_norm',
    },
    needs={
        'megatron.core.distributed:DistributedDataParallelConfig': 'check_for_nan_in_grad',
        'swift.dataset.packing:PackingDataset': 'packed_idx',
    },
    outside={'nan-origin': 'what is raised here needs no other explanation'},
)


def _applies(args: Arguments) -> bool:
    """In fp16 the loss scaler skips."""
    return PATCH.turned_on() and not args.fp16


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:wrap_model')
def let_it_reach_the_norm(original: Original[list[Model]], args: Arguments, *others: object, **kwargs: object) -> Any:
    models = original(args, *others, **kwargs)
    for model in models:
        if _applies(args) and hasattr(model, 'ddp_config'):
            model.ddp_config.check_for_nan_in_grad = False
    return models


@PATCH.wraps(f'{TRAINER}.setup_training', without_setting=True)
def remember_the_count(original: Original[T], self: Trainer, train_dataset: Dataset, val_dataset: Dataset) -> T:
    """Also with the option off, so that the next checkpoint passes it on."""
    if PATCH.turned_on() and self.args.fp16 and is_rank_zero():
        logger.warning(f'{settings.SKIP_NON_FINITE.as_set()} has no effect: in fp16 the loss scaler skips such steps.')
    folders = (folder for _, folder, _ in resume.named_weights(self.args))
    marks = (completion.marker(each) for each in folders if 0 < self.state.iteration == completion.step_of(each))
    steps = [step for mark in marks for step in (mark or {}).get('skipped_steps', ())]
    everywhere = gathered(steps) if _applies(self.args) else [steps]  # not every node need see the mark
    self.swift_guard_skipped_steps = sorted({step for each in everywhere for step in each})
    self.swift_guard_origins = partial(origins.of, train_dataset)
    return original(self, train_dataset, val_dataset)


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def remember_rows(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: object) -> T:
    """Follow the rows in a job without the watchdog, which otherwise does that."""
    return original(self, dataset, batch_sampler if rank_monitor.shared else samples.RememberingSampler(batch_sampler))


@PATCH.wraps(f'{TRAINER}.cyclic_iter')
def note_each_batch(
    original: Original[Iterator[Batch]], self: Trainer, iterable: object, use_origin_cyclic: bool = False
) -> Iterator[Batch]:
    batches = original(self, iterable, use_origin_cyclic)
    return batches if rank_monitor.shared else samples.shown(batches, iterable, self.template.tokenizer)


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


@PATCH.wraps(f'{TRAINER}.train_step')
def skip_it(original: Original[T], self: Trainer, train_data_iterator: object) -> T:
    if not _applies(self.args) or not hasattr(self, 'swift_guard_skipped_steps'):
        return original(self, train_data_iterator)
    if not hasattr(self, 'swift_guard_biases'):  # a router's is updated beside the optimizer
        modules = (module for model in self.unwrapped_models for module in model.modules())
        self.swift_guard_biases = [each for each in modules if getattr(each, 'expert_bias', None) is not None]
    trail, biases = Trail(), [module.expert_bias.clone() for module in self.swift_guard_biases]
    with _stepping_only_if_finite(self.optimizer) as norm, swapped(self, forward_step=trail.around(self.forward_step)):
        result = original(self, train_data_iterator)
    if all(math.isfinite(each or 0) for each in norm):
        return result
    step, skipped, limit = self.state.iteration + 1, self.swift_guard_skipped_steps, settings.SKIP_NON_FINITE.get()
    if len(skipped) >= limit:
        raise trail.explanation(step, f' {settings.SKIP_NON_FINITE.name}={limit} allows no more steps to be skipped.')
    skipped.append(step)
    for module, bias in zip(self.swift_guard_biases, biases, strict=True):
        module.expert_bias.copy_(bias)
    headline = f'Step {step} is skipped ({len(skipped)} of at most {limit}): its gradient is not finite.'
    skipped_steps.announce(headline, step, trail, self.swift_guard_origins, origins.in_words, self.args.output_dir)
    return result
