from collections.abc import Iterator
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger, warn_once
from swift_guard.patching import Patch, events, patch_named, swapped, user_code
from swift_guard.speed.balance import limits, stored_lengths, weights
from swift_guard.speed.balance.run import BalancedRun
from swift_guard.upstream import (
    IGNORE_INDEX,
    TRAINER,
    Arguments,
    Batch,
    Dataset,
    Json,
    Model,
    Original,
    PackedSeqParams,
    T,
    Tensor,
    Tensors,
    Trainer,
    dist,
    mpu,
    torch,
)

_SFT, _DPO = 'swift.megatron.trainers.trainer:MegatronTrainer', 'swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer'
PATCH = Patch(
    group='speed',
    fault='Every micro-batch has the same number of rows, however long they are. Ranks and stages wait for the '
    'longest row, and short ones leave the device idle.',
    retire_when="ms-swift deals a step's rows by their cost.",
    contract={
        '_log_callback': 'The losses that Megatron sums over micro-batches are rescaled after it returns.',
        '_aggregated_metrics': 'The function gets another number of micro-batches. The patch steps aside if a plugin '
        'wraps the loader or the step.',
    },
    stops_job='A plugin changes the number of micro-batches during training, in code that is not found beforehand.',
    changes_numbers='Rounding, and losses that depend on the micro-batch, such as the balancing loss of a MoE model.',
    tuned_by=(settings.BALANCE_TOKENS,),
    setting=(settings.BALANCE, '1'),
    some_jobs_require={
        'loss-normalisation': "a micro-batch's weight assumes its loss under context parallelism",
        'mtp-context-parallel': "the MTP heads' weights assume their loss under context parallelism",
    },
    fault_in={
        'swift.megatron.trainers.batch_sampler:MegatronPretrainingRandomSampler': '__iter__',
        _SFT: 'loss_func',
        _DPO: 'loss_func',
    },
    swaps={
        TRAINER: '_create_dataloader _all_reduce_metric',
        'swift.megatron.arguments.rlhf_args:MegatronRLHFArguments': 'num_microbatches rpo_alpha',
        'megatron.core.models.gpt:GPTModel': 'compute_language_model_loss',
    },
    needs={
        'swift.megatron.callbacks': 'megatron_callbacks_map',
        TRAINER: 'data_collator',
        'swift.megatron.utils': 'get_padding_to',
        'datasets:Dataset': '_indices',
        'mcore_bridge.model': 'GPTModel',
    },
)
# A balanced step has other micro-batches, and another number of them, from the loader to the loss.
_BALANCED_PATH = (*user_code.LOADER_PATH, *user_code.ITERATOR_PATH, 'train_step')
_MODEL_PATH = ('forward', '_postprocess', 'compute_language_model_loss')
_COLLATORS = ('data_collator', '_data_collator', '_rlhf_data_collator')
_SUMMED_OVER_MICRO_BATCHES = ('load_balancing_loss', 'z_loss', 'indexer_loss')


def _run(trainer: Trainer) -> BalancedRun | None:
    return run_state.of(trainer).balance


def _plugin_on_the_path(trainer: Trainer, sampler: object) -> str | None:
    """Return the file of a user's code that may depend on how the samples are split into micro-batches."""
    found = [
        user_code.in_step(trainer, also=_BALANCED_PATH),
        user_code.in_methods(sampler, ['__iter__']),
        user_code.in_methods(trainer.template, _COLLATORS),
        user_code.in_callbacks(trainer.args.callbacks, mentioning='num_microbatches'),
    ]
    for model in trainer.unwrapped_models:
        found += [user_code.in_methods(model, _MODEL_PATH), user_code.in_hooks(model)]
    return next(filter(None, found), None)


def _other_code(trainer: Trainer, sampler: object) -> str | None:
    """The weights are worked out for upstream's losses as the patches leave them."""
    args, shared = trainer.args, trainer.args.context_parallel_size > 1
    if plugin := _plugin_on_the_path(trainer, sampler):
        return f'the loss or the order of the rows may come from {plugin}'
    per_token = args.calculate_per_token_loss
    needed = {
        'mtp-context-parallel': shared and args.mtp_num_layers,
        'loss-normalisation': per_token if args.rlhf_type else shared and not per_token,
    }
    for name, is_needed in needed.items():
        if is_needed and not patch_named(name).enabled():
            return f'this job needs {name}'
    return None


def _start(trainer: Trainer, dataset: Dataset, sampler: object) -> BalancedRun | None:
    rows = stored_lengths.agreed(dataset, trainer.args, _other_code(trainer, sampler) or limits.of_the_model(trainer))
    if isinstance(rows, str):
        _decline(trainer, rows)
        return None
    run = BalancedRun(trainer, rows, sampler)
    if is_rank_zero():
        logger.info(f'Steps are balanced, in micro-batches of up to {run.largest:,} tokens.')
        if causes := limits.inexact(trainer.args, trainer.config):
            logger.warning(f"With {' and '.join(causes)}, balanced results differ from stock's as between layouts.")
    return run


def _decline(trainer: Trainer, reason: str) -> None:
    run_state.of(trainer).why_not_balanced = reason
    if is_rank_zero():
        warn_once(f'{settings.BALANCE.name} has no effect: {reason}.')


@PATCH.wraps(f'{TRAINER}._prepare_data_iterator')
def load_by_the_plan(
    original: Original[T], self: Trainer, train_dataset: Dataset, *others: object, **options: object
) -> T:
    if PATCH.turned_on() and (reason := limits.obstacle(self.args, self.config)):
        _decline(self, reason)
    if not PATCH.turned_on() or reason:
        return original(self, train_dataset, *others, **options)
    create: Original[Any] = self._create_dataloader
    state = run_state.of(self)

    def create_balanced(dataset: Dataset, batch_sampler: object) -> Iterator[Batch]:
        if dataset is not train_dataset or not hasattr(batch_sampler, 'shuffle'):  # the validation's, or a plugin's
            return create(dataset, batch_sampler)
        if not state.balance and not state.why_not_balanced:  # once for all virtual stages
            state.balance = _start(self, dataset, batch_sampler)
        if not (run := _run(self)):
            return create(dataset, batch_sampler)
        if not run.loss.needs_weights:
            return create(dataset, run.schedule)
        loader = create(weights.Weighed(dataset, run.loss, self.data_collator), run.schedule)
        loader.collate_fn = weights.as_collated
        return loader

    with swapped(self, _create_dataloader=create_balanced):
        iterators = original(self, train_dataset, *others, **options)
    if not state.balance and not state.why_not_balanced:
        _decline(self, 'a plugin chooses the rows')
    return iterators


@PATCH.acts(events.TRAIN.during)
def end_the_planning(call: events.TrainerCall) -> Iterator[None]:
    state = run_state.of(call.trainer)
    try:
        yield
    finally:
        if state.balance:
            state.balance.schedule.close()
            state.balance = None


@PATCH.acts(events.STEP.during)
def run_the_planned_count(step: events.Step) -> Iterator[None]:
    args = step.trainer.args
    run = _run(step.trainer)
    if not run:
        yield
        return
    if args.num_microbatches != run.usual_count:
        raise SwiftGuardError(
            f'A plugin has changed the number of micro-batches from {run.usual_count} to {args.num_microbatches}, but '
            f'the balanced steps are planned ahead. Unset {settings.BALANCE.name}.'
        )
    with run.step() as count, swapped(args, num_microbatches=count):
        yield
    metrics = step.metrics
    # Upstream averages DPO's metrics over the micro-batches of all steps since the last log.
    if metrics and run.loss.pairs:
        means = {name: torch.stack([each[name] for each in metrics]).mean() for name in metrics[0]}
        metrics[:] = [means] * args.num_microbatches


@PATCH.wraps(f'{TRAINER}._log_callback')
def average_over_what_ran(original: Original[None], self: Trainer, logs: Json, n_steps: int) -> None:
    original(self, logs, n_steps)
    if run := _run(self):
        stretch = run.stretch_since_asked()
        logs.update({name: logs[name] / stretch for name in logs if name.endswith(_SUMMED_OVER_MICRO_BATCHES)})


@PATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def keep_with_the_labels(original: Original[Batch], args: Arguments, data: Batch, vp_stage: int | None = None) -> Batch:
    batch = original(args, data, vp_stage)
    if (found := batch.pop(weights.KEY, None)) is not None and (labels := batch['labels']) is not None:
        run_state.note_on(labels).loss_weights = weights.by_token(found, labels, batch.get('packed_seq_params'), args)
    return batch


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel._postprocess')
def weigh_the_mtp_heads(original: Original[T], self: Model, *args: object, **kwargs: object) -> T:
    labels = kwargs.get('labels')
    if (found := run_state.notes_of(labels).loss_weights) is None or not self.mtp_process:
        return original(self, *args, **kwargs)
    compute, heads = self.compute_language_model_loss, iter(found[1:])

    def weighed(shifted: Tensor, logits: object) -> Tensor:
        if shifted is labels:
            return compute(shifted, logits)
        value, gradient = next(heads)
        return weights.with_gradient_times(compute(shifted, logits) * value, gradient / value)

    with swapped(self, compute_language_model_loss=weighed):
        return original(self, *args, **kwargs)


@PATCH.wraps(f'{_SFT}.loss_func')
def weigh_the_tokens(original: Original[T], self: Trainer, output_tensor: Tensor, **inputs: object) -> T:
    found = run_state.notes_of(inputs.get('labels')).loss_weights
    if found is not None and not self.args.calculate_per_token_loss:
        output_tensor = weights.with_gradient_times(output_tensor, found[0, 1])
    return original(self, output_tensor, **inputs)


@PATCH.wraps(f'{_DPO}.loss_func')
def weigh_the_pairs(
    original: Original[Any], self: Trainer, output_tensor: Tensor, *, labels: Any, packed_seq_params: PackedSeqParams
) -> Any:
    if not (run := _run(self)) or not run.stretch:
        return original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)
    pairs = len(labels if packed_seq_params is None else packed_seq_params.seq_lens) // 2
    share, alpha, reduce = pairs * run.stretch / self.args.micro_batch_size, run.loss.rpo_alpha, self._all_reduce_metric
    if alpha:  # the policy's output follows the reference's
        token_weights: Any = run_state.notes_of(labels).loss_weights
        nll = (output_tensor[len(labels) :] * (labels != IGNORE_INDEX) * token_weights[0, 0]).sum()

    def reduce_weighed(metrics: Tensors) -> Tensors:
        metrics = {name: value * share for name, value in metrics.items()}
        if alpha:
            whole = nll.detach().clone()
            if self.args.context_parallel_size > 1:
                dist.all_reduce(whole, group=mpu.get_context_parallel_group())
            metrics.update(loss=metrics['loss'] + alpha * whole, nll_loss=whole)
        return reduce(metrics)

    with swapped(self.args, rpo_alpha=None), swapped(self, _all_reduce_metric=reduce_weighed):
        loss, metrics = original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)
    return loss * share + (alpha * nll if alpha else 0), metrics
