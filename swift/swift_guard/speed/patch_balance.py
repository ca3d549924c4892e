"""balance: distribute each step's samples over ranks and micro-batches by their cost.

Upstream: `MegatronPretrainingRandomSampler.__iter__` gives every rank micro-batches of `--micro_batch_size` samples,
however long those samples are.

Problem: ranks and pipeline stages wait for the micro-batch with the longest samples, and micro-batches of short samples
leave the device idle. With samples of very different lengths, steps are much slower than they need to be.

Fix: with SWIFT_GUARD_BALANCE=1, keep the samples of each step, but split them so that all ranks get about the same
work. The number of micro-batches then varies from step to step. Losses that are a mean within a micro-batch are
reweighted, so that the gradient and the logged metrics stay the same up to rounding. The logic is in `balance/`.
"""

from collections.abc import Iterator
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state, speed_options
from swift_guard.log import logger
from swift_guard.patching import Patch, events, patch_named, swapped, user_code
from swift_guard.speed.balance import limits, stored_lengths, stored_repeats, weights
from swift_guard.speed.balance.repeats import Repeats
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

_SFT_TRAINER = 'swift.megatron.trainers.trainer:MegatronTrainer'
_DPO_TRAINER = 'swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer'

PATCH = Patch(
    group='speed',
    fault='Every micro-batch has the same number of samples, however long they are. Ranks and pipeline stages wait for '
    'the longest samples, and short samples leave the device idle.',
    retire_when="ms-swift distributes a step's samples by their cost.",
    contract={
        '_log_callback': 'The losses that Megatron sums over micro-batches are rescaled after this function returns.',
        '_aggregated_metrics': 'The function gets a different number of micro-batches. Balancing stays off if a plugin '
        'wraps the data loader or the step.',
    },
    stops_job='A plugin changes the number of micro-batches during training, and the patch did not detect that plugin '
    'before training began.',
    changes_numbers='The rounding changes. So do losses that depend on the micro-batch, such as the load-balancing '
    'loss of a MoE model.',
    tuned_by=(settings.BALANCE_TOKENS,),
    setting=(settings.BALANCE, '1'),
    some_jobs_require={
        'loss-normalisation': 'under context parallelism, the loss weights assume the corrected loss',
        'mtp-context-parallel': 'under context parallelism, the MTP weights assume the corrected MTP loss',
    },
    fault_in={
        'swift.megatron.trainers.batch_sampler:MegatronPretrainingRandomSampler': '__iter__',
        _SFT_TRAINER: 'loss_func',
        _DPO_TRAINER: 'loss_func',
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

# These methods see a balanced step's micro-batches, or their number. A user's code in any of them turns balancing off.
_TRAINER_METHODS = (*user_code.LOADER_PATH, *user_code.ITERATOR_PATH, 'train_step')
_MODEL_METHODS = ('forward', '_postprocess', 'compute_language_model_loss')
_TEMPLATE_METHODS = ('data_collator', '_data_collator', '_rlhf_data_collator')
# Megatron sums the metrics whose names end like this over micro-batches.
_SUMMED_OVER_MICRO_BATCHES = ('load_balancing_loss', 'z_loss', 'indexer_loss')


def _balanced_run(trainer: Trainer) -> BalancedRun | None:
    return run_state.of(trainer).balance


def _find_plugin(trainer: Trainer, sampler: object) -> str | None:
    """Return the file of a user's code that may depend on how the samples are split into micro-batches."""
    files = [
        user_code.in_step(trainer, also=_TRAINER_METHODS),
        user_code.in_methods(sampler, ['__iter__']),
        user_code.in_methods(trainer.template, _TEMPLATE_METHODS),
        user_code.in_callbacks(trainer.args.callbacks, mentioning='num_microbatches'),
    ]
    for model in trainer.unwrapped_models:
        files.append(user_code.in_methods(model, _MODEL_METHODS))
        files.append(user_code.in_hooks(model))
    for file in files:
        if file:
            return file
    return None


def _required_patches(args: Arguments) -> list[str]:
    """List the patches that correct this job's losses. The weights are derived for the corrected losses."""
    has_context_parallelism = args.context_parallel_size > 1
    names = []
    if has_context_parallelism and args.mtp_num_layers:
        names.append('mtp-context-parallel')
    if args.rlhf_type:
        needs_normalisation = args.calculate_per_token_loss
    else:
        needs_normalisation = has_context_parallelism and not args.calculate_per_token_loss
    if needs_normalisation:
        names.append('loss-normalisation')
    return names


def _obstacle_on_this_rank(trainer: Trainer, sampler: object) -> str | None:
    """Return why this rank cannot balance although the job's flags allow it, or None."""
    plugin = _find_plugin(trainer, sampler)
    if plugin:
        return f'the code in {plugin} may change the loss or the order of the samples'
    # A change to the number of micro-batches stops a balanced job. SWIFT_GUARD_FAST=1 must not take that risk.
    plugin = user_code.between_steps(trainer)
    if plugin and settings.BALANCE.is_implied():
        return f'the code in {plugin} runs between steps, and may change the number of micro-batches'
    for name in _required_patches(trainer.args):
        if not patch_named(name).enabled():
            return f'this job also needs the patch {name}, which is off. `swift-guard patches {name}` shows why'
    return limits.model_obstacle(trainer)


def _decline_to_balance(trainer: Trainer, reason: str) -> None:
    run_state.of(trainer).why_not_balanced = reason
    speed_options.say_no_effect(settings.BALANCE, reason, instead='Training goes on without balancing.')


def _read_repeats(dataset: Dataset) -> Repeats | None:
    """Return the prefixes that the samples have in common. Warn if they cannot be known."""
    repeats = stored_repeats.read_on_all_ranks(dataset)
    if repeats is None and is_rank_zero():
        logger.warning(
            'Balancing counts repeated prefixes like any other tokens, because the tokens of this dataset are not '
            'stored, or differ between ranks. Sharing may then save less time and memory than it does without '
            f'balancing. If the job is slower or runs out of memory, turn {settings.BALANCE.name} off.'
        )
    return repeats


def _start_balancing(trainer: Trainer, dataset: Dataset, sampler: object) -> BalancedRun | None:
    """Agree with all ranks on whether to balance, and log the decision. Return a `BalancedRun`, or None if not."""
    obstacle = _obstacle_on_this_rank(trainer, sampler)
    samples_or_reason = stored_lengths.read_on_all_ranks(dataset, trainer.args, obstacle)
    if isinstance(samples_or_reason, str):
        _decline_to_balance(trainer, samples_or_reason)
        return None

    samples = samples_or_reason
    if run_state.of(trainer).shares_prefixes:
        samples.repeats = _read_repeats(dataset)
    run = BalancedRun(trainer, samples, sampler)
    if is_rank_zero():
        logger.info(f'Steps are balanced, in micro-batches of up to {run.max_micro_batch_tokens:,} tokens.')
        features = limits.features_that_change_results(trainer.args, trainer.config)
        if features:
            logger.warning(
                f'With {" and ".join(features)}, the results depend on which samples share a micro-batch. Balancing '
                'therefore changes the losses and gradients, as another parallel layout would. To avoid that, '
                f'{settings.BALANCE.how_to_turn_off()}.'
            )
    return run


@PATCH.wraps(f'{TRAINER}._prepare_data_iterator')
def use_balanced_sampler(
    original: Original[T], self: Trainer, train_dataset: Dataset, *others: object, **options: object
) -> T:
    """Let upstream create its data loaders, but give the training loader our schedule as its batch sampler."""
    if not PATCH.turned_on():
        return original(self, train_dataset, *others, **options)
    reason = limits.obstacle(self.args, self.config)
    if reason:
        _decline_to_balance(self, reason)
        return original(self, train_dataset, *others, **options)

    create_loader: Original[Any] = self._create_dataloader
    state = run_state.of(self)

    def create_balanced_loader(dataset: Dataset, batch_sampler: object) -> Iterator[Batch]:
        """Create a loader. The validation set, and a plugin's own kind of sampler, are left as they are."""
        if dataset is not train_dataset or not hasattr(batch_sampler, 'shuffle'):
            return create_loader(dataset, batch_sampler)
        # Each virtual stage has a loader of its own. All of them share one decision and one schedule.
        if not state.balance and not state.why_not_balanced:
            state.balance = _start_balancing(self, dataset, batch_sampler)
        run = state.balance
        if not run:
            return create_loader(dataset, batch_sampler)
        if not run.weighting.needs_weights:
            return create_loader(dataset, run.schedule)
        loader = create_loader(weights.WeightedDataset(dataset, run.weighting, self.data_collator), run.schedule)
        loader.collate_fn = weights.already_collated
        return loader

    with swapped(self, _create_dataloader=create_balanced_loader):
        iterators = original(self, train_dataset, *others, **options)
    if not state.balance and not state.why_not_balanced:
        _decline_to_balance(self, "a plugin has replaced ms-swift's sampler or data loader")
    return iterators


@PATCH.acts(events.TRAIN.during)
def stop_planning_after_training(call: events.TrainerCall) -> Iterator[None]:
    """End the thread that plans the steps."""
    state = run_state.of(call.trainer)
    try:
        yield
    finally:
        if state.balance:
            state.balance.schedule.close()
            state.balance = None


@PATCH.acts(events.STEP.during)
def run_planned_micro_batches(step: events.Step) -> Iterator[None]:
    """Make upstream run the planned number of micro-batches in this step."""
    args = step.trainer.args
    run = _balanced_run(step.trainer)
    if not run:
        yield
        return
    if args.num_microbatches != run.original_count:
        raise SwiftGuardError(
            f'A plugin has changed the number of micro-batches from {run.original_count} to {args.num_microbatches}, '
            f'but balancing has already planned the steps for the old number. To train without balancing, '
            f'{settings.BALANCE.how_to_turn_off()} and start the job again.'
        )
    with run.step() as count, swapped(args, num_microbatches=count):
        yield

    # Upstream averages DPO's metrics over the micro-batches of all steps since the last log. A step with more
    # micro-batches would weigh more. So report the step's mean, once for each original micro-batch.
    metrics = step.metrics
    if metrics and run.weighting.is_dpo:
        means = {}
        for name in metrics[0]:
            means[name] = torch.stack([of_micro_batch[name] for of_micro_batch in metrics]).mean()
        metrics[:] = [means] * args.num_microbatches


@PATCH.wraps(f'{TRAINER}._log_callback')
def rescale_auxiliary_losses(original: Original[None], self: Trainer, logs: Json, n_steps: int) -> None:
    """Correct the logged auxiliary losses, which upstream divides by the number of micro-batches before balancing."""
    original(self, logs, n_steps)
    run = _balanced_run(self)
    if not run:
        return
    count_ratio = run.take_mean_count_ratio()
    for name in logs:
        if name.endswith(_SUMMED_OVER_MICRO_BATCHES):
            logs[name] = logs[name] / count_ratio


@PATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def attach_weights_to_labels(
    original: Original[Batch], args: Arguments, data: Batch, vp_stage: int | None = None
) -> Batch:
    """Move the loss weights from the batch to the labels' `TensorNotes`, because the model gets every batch key."""
    batch = original(args, data, vp_stage)
    sequence_weights = batch.pop(weights.BATCH_KEY, None)
    if sequence_weights is None or batch['labels'] is None:  # only the last pipeline stage has labels
        return batch
    labels = batch['labels']
    token_weights = weights.expand_to_tokens(sequence_weights, labels, batch.get('packed_seq_params'), args)
    run_state.note_on(labels).loss_weights = token_weights
    return batch


@PATCH.wraps('mcore_bridge.model.gpt_model:GPTModel._postprocess')
def weight_mtp_losses(original: Original[T], self: Model, *args: object, **kwargs: object) -> T:
    """Apply each MTP head's weights to its token losses."""
    labels = kwargs.get('labels')
    token_weights = run_state.notes_of(labels).loss_weights
    if token_weights is None or not self.mtp_process:
        return original(self, *args, **kwargs)
    compute_loss = self.compute_language_model_loss
    mtp_weights = iter(token_weights[1:])

    def compute_weighted_loss(head_labels: Tensor, logits: object) -> Tensor:
        # Upstream calls this for each MTP head in order, with shifted labels, and then for the main head.
        if head_labels is labels:
            return compute_loss(head_labels, logits)
        value_factor, gradient_factor = next(mtp_weights)
        losses = compute_loss(head_labels, logits) * value_factor
        return weights.scale_gradient(losses, gradient_factor / value_factor)

    with swapped(self, compute_language_model_loss=compute_weighted_loss):
        return original(self, *args, **kwargs)


@PATCH.wraps(f'{_SFT_TRAINER}.loss_func')
def weight_sft_loss(original: Original[T], self: Trainer, output_tensor: Tensor, **inputs: object) -> T:
    """Weight the gradient of the main loss. The logged loss is a mean over all tokens, and needs no weights."""
    token_weights = run_state.notes_of(inputs.get('labels')).loss_weights
    if token_weights is not None and not self.args.calculate_per_token_loss:
        output_tensor = weights.scale_gradient(output_tensor, token_weights[weights.MAIN_HEAD, weights.GRADIENT])
    return original(self, output_tensor, **inputs)


def _weighted_rpo_nll(output_tensor: Tensor, labels: Tensor) -> Tensor:
    """Return this rank's part of RPO's NLL term: the chosen responses' token losses, with their original weights."""
    token_weights: Any = run_state.notes_of(labels).loss_weights
    policy_losses = output_tensor[len(labels) :]  # the policy's output follows the reference's output
    return (policy_losses * (labels != IGNORE_INDEX) * token_weights[weights.MAIN_HEAD, weights.VALUE]).sum()


@PATCH.wraps(f'{_DPO_TRAINER}.loss_func')
def weight_dpo_loss(
    original: Original[Any], self: Trainer, output_tensor: Tensor, *, labels: Any, packed_seq_params: PackedSeqParams
) -> Any:
    """Weight a micro-batch's loss and metrics by its number of pairs, so that all pairs of a step count equally."""
    run = _balanced_run(self)
    if not run or not run.count_ratio:  # evaluations are not balanced
        return original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)

    # Upstream takes the mean over this micro-batch's pairs, and Megatron divides by the number of micro-batches.
    sequences = labels if packed_seq_params is None else packed_seq_params.seq_lens
    pairs = len(sequences) // 2
    batch_weight = pairs * run.count_ratio / self.args.micro_batch_size

    # RPO's term is a mean over tokens, so it needs other weights. We hide it from upstream, and add it ourselves.
    rpo_alpha = run.weighting.rpo_alpha
    nll = _weighted_rpo_nll(output_tensor, labels) if rpo_alpha else None
    reduce_metrics = self._all_reduce_metric

    def reduce_weighted_metrics(metrics: Tensors) -> Tensors:
        """Weight the metrics, and add RPO's term to them, before upstream averages them over the ranks."""
        metrics = {name: value * batch_weight for name, value in metrics.items()}
        if nll is not None:
            total_nll = nll.detach().clone()
            if self.args.context_parallel_size > 1:
                dist.all_reduce(total_nll, group=mpu.get_context_parallel_group())
            metrics['loss'] = metrics['loss'] + rpo_alpha * total_nll
            metrics['nll_loss'] = total_nll
        return reduce_metrics(metrics)

    with swapped(self.args, rpo_alpha=None), swapped(self, _all_reduce_metric=reduce_weighted_metrics):
        loss, metrics = original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)
    loss = loss * batch_weight
    if nll is not None:
        loss = loss + rpo_alpha * nll
    return loss, metrics
