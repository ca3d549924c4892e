"""whole-evaluation: score every validation sample exactly once in each evaluation.

Upstream: `MegatronArguments.init_iters` rounds the validation set down to a whole number of global batches.
`BaseMegatronTrainer.evaluate` takes that many batches from an endless iterator, which continues where the last
evaluation stopped.

Problem: each evaluation scores other samples, some twice and some not at all. The evaluation loss changes even if the
weights do not, and the best checkpoint is chosen from these losses. A validation set with less than one micro-batch
per rank is skipped.

Fix: round the number of batches up, and build an iterator in which each sample appears once per evaluation (see
evaluation_batches.py). Ranks with no samples left run a filler batch. Weight each micro-batch's metrics by its number
of samples, so that a filler has no effect.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import warn_once
from swift_guard.patching import Overlay, Patch, Remedy, Severity, Topic, WrongResult, events, swapped, user_code
from swift_guard.training import evaluation_batches, evaluation_coverage
from swift_guard.training.evaluation_batches import BatchInfo, ValidationIterator
from swift_guard.upstream import (
    ROLLOUT_METHODS,
    TRAINER,
    Arguments,
    Dataset,
    Model,
    Original,
    Tensor,
    Tensors,
    Trainer,
    dist,
    mpu,
    torch,
)

_ARGUMENTS = 'swift.megatron.arguments.megatron_args:MegatronArguments'

PATCH = Patch(
    group='results',
    fault='An evaluation scores full global batches, starting where the last evaluation stopped. So each evaluation '
    'sees other samples, some twice and some not at all, and a small validation set is skipped. The best checkpoint is '
    'chosen from these losses.',
    retire_when='ms-swift scores each validation sample once.',
    contract={
        'args.eval_iters': 'The number of evaluation iterations is rounded up, not down.',
        'val_data_iterator': 'The validation iterator ends with filler batches, whose results are ignored. The patch '
        'does nothing if a plugin has code in the loader, the iterators, `evaluate` or the step.',
    },
    changes_numbers='The evaluation loss, and therefore the choice of the best checkpoint.',
    fault_in={
        TRAINER: 'evaluate',
        _ARGUMENTS: 'init_iters',
        'swift.megatron.trainers.trainer:MegatronTrainer': 'loss_func',
    },
    swaps={
        TRAINER: 'forward_step _all_reduce_metric',
        'swift.metrics.reranker:RerankerMetrics': 'update?',
        'swift.megatron.trainers.kto_trainer:DummyKTOTrainer': 'accelerator',
        'swift.dataset.utils:LazyLLMDataset': '_idx',
    },
    needs={
        TRAINER: '_create_dataloader cyclic_iter data_collator',
        'swift.megatron.trainers.kto_trainer:MegatronKTOTrainer': 'dummy_kto_trainer',
    },
)

# This patch bypasses upstream's validation loader, and changes how the metrics are reduced. That could break a plugin
# that overrides one of these methods of the trainer.
_EVALUATION_PATH = (
    '_prepare_dataloader',
    '_create_dataloader',
    *user_code.ITERATOR_PATH,
    'evaluate',
    '_aggregated_metrics',
)


class _Validation(NamedTuple):
    """The job's own validation set. A plugin may evaluate on other sets too, which this patch leaves alone."""

    dataset: Dataset
    upstream_eval_iters: int


_validation = _Validation(None, 0)


@PATCH.wraps(f'{_ARGUMENTS}.init_iters')
def round_eval_iters_up(
    original: Original[None], self: Arguments, train_dataset: Dataset, val_dataset: Dataset
) -> None:
    """Set `eval_iters` to cover the validation set, unless --eval_iters asks for less."""
    global _validation
    requested = self.eval_iters
    original(self, train_dataset, val_dataset)
    _validation = _Validation(val_dataset, self.eval_iters)

    if self.rlhf_type in ROLLOUT_METHODS or not hasattr(val_dataset, '__len__'):
        return
    needed = math.ceil(len(val_dataset) / self.global_batch_size)
    if requested < 0:  # The default, which means no limit.
        self.eval_iters = needed
    else:
        self.eval_iters = min(requested, needed)


@PATCH.wraps(f'{TRAINER}._prepare_data_iterator')
def replace_validation_iterator(
    original: Original[Any],
    self: Trainer,
    train_dataset: Dataset,
    val_dataset: Dataset = None,
    *others: object,
    **options: object,
) -> Any:
    """Return upstream's training iterator, together with a validation iterator that has each sample once."""
    args = self.args
    is_validation_set_of_job = val_dataset is not None and val_dataset is _validation.dataset
    if not is_validation_set_of_job or args.rlhf_type in ROLLOUT_METHODS or not args.eval_iters:
        return original(self, train_dataset, val_dataset, *others, **options)

    plugin = user_code.in_step(self, also=_EVALUATION_PATH)
    if plugin:
        if is_rank_zero():
            warn_once(
                f'Evaluation runs as in unpatched ms-swift, because the code in {plugin} takes part in it. Only full '
                'global batches are scored, so some validation samples may count twice or not at all. To avoid that, '
                'make the number of validation samples a multiple of --global_batch_size.'
            )
        args.eval_iters = _validation.upstream_eval_iters
        return original(self, train_dataset, val_dataset, *others, **options)

    loader, batch_infos = _create_validation_loader(self, val_dataset)
    train_iterator = original(self, train_dataset, None, *others, **options)[0]
    return train_iterator, ValidationIterator(self.cyclic_iter(loader, use_origin_cyclic=True), batch_infos)


def _create_validation_loader(trainer: Trainer, dataset: Dataset) -> tuple[object, list[BatchInfo]]:
    """Return a loader of this rank's micro-batches for one evaluation, and their descriptions. Update `eval_iters`."""
    args = trainer.args
    rank = mpu.get_data_parallel_rank()
    num_ranks = mpu.get_data_parallel_world_size()
    max_samples = args.eval_iters * args.global_batch_size

    is_stream = not hasattr(dataset, '__len__')
    if is_stream:
        # Upstream asks for one iterator per virtual pipeline stage. Read the stream only once for all of them.
        state = run_state.of(trainer)
        if state.streamed_validation is None:
            state.streamed_validation = evaluation_batches.read_stream(
                dataset, max_samples, args.micro_batch_size, rank, num_ranks
            )
        pickled_samples, num_samples = state.streamed_validation
    else:
        num_samples = min(max_samples, len(dataset))
    args.eval_iters = math.ceil(num_samples / args.global_batch_size)

    # Embedding and reranker losses compare samples with each other, so a filler would change them. A stream cannot
    # avoid fillers, because its samples were assigned to the ranks while it was read.
    compares_samples = args.task_type not in ('causal_lm', 'seq_cls')
    no_filler = compares_samples and not is_stream
    rounds = evaluation_batches.assign_samples(num_samples, args.micro_batch_size, num_ranks, no_filler=no_filler)

    # Upstream runs a fixed number of micro-batches, so complete the last global batch with fillers.
    while len(rounds) < args.eval_iters * args.num_microbatches:
        rounds.append([range(0)] * num_ranks)

    batch_sampler = [list(batches[rank]) or [evaluation_batches.FILLER_INDEX] for batches in rounds]
    if is_stream:
        samples: Dataset = evaluation_batches.PickledDataset(pickled_samples)
        loader = torch.utils.data.DataLoader(samples, batch_sampler=batch_sampler, collate_fn=trainer.data_collator)
    else:
        loader = trainer._create_dataloader(evaluation_batches.RepeatableDataset(dataset), batch_sampler)
    return loader, evaluation_batches.describe_batches(rounds, rank)


@PATCH.acts(events.EVALUATE.during)
def weight_metrics_by_samples(call: events.TrainerCall) -> Iterator[None]:
    """During an evaluation, route each micro-batch's loss function through `_weighted_loss`."""
    trainer = call.trainer
    forward_step = trainer.forward_step

    def forward_step_with_weighted_loss(data_iterator: object, model: Model) -> object:
        output, loss_func = forward_step(data_iterator, model)
        if isinstance(data_iterator, ValidationIterator):  # A plugin may evaluate on batches of its own.
            loss_func = partial(_weighted_loss, trainer, data_iterator.current, loss_func)
        return output, loss_func

    with swapped(trainer, forward_step=forward_step_with_weighted_loss):
        yield


def _weighted_loss(
    trainer: Trainer, batch: BatchInfo, loss_func: Original[Any], *args: object, **kwargs: object
) -> object:
    """Call upstream's loss function, and make its metrics count each real sample once.

    Upstream has two kinds of metric. It adds up a [sum, count] pair, which is right for any batch size. It averages a
    single number over the micro-batches and the ranks, which is right only if they all have as many samples. So each
    mean m of n samples is turned into the pair [m * n, n]. For a filler batch, every pair is [0, 0].
    """
    is_filler = batch.num_samples == 0
    all_reduce_metric = trainer._all_reduce_metric
    reduced_names: set[str] = set()

    def all_reduce_as_sums(metric: Tensors, reduction: object = dist.ReduceOp.AVG, group: object = None) -> Tensors:
        reduced_names.update(metric)
        if reduction == dist.ReduceOp.SUM:
            weight = 0 if is_filler else 1
            return all_reduce_metric({name: value * weight for name, value in metric.items()}, reduction, group)
        pairs = {name: _sum_and_count(mean, batch.num_samples) for name, mean in metric.items()}
        return all_reduce_metric(pairs, dist.ReduceOp.SUM, group)

    with ExitStack() as stack:
        stack.enter_context(swapped(trainer, _all_reduce_metric=all_reduce_as_sums))
        # Rerankers and embedding models also collect their scores in `eval_metrics`.
        if is_filler and getattr(trainer, 'eval_metrics', None):
            stack.enter_context(swapped(trainer.eval_metrics, update=lambda *scores: None))
        # KTO estimates the KL divergence as a mean over all ranks.
        kto_trainer = getattr(trainer, 'dummy_kto_trainer', None)
        if kto_trainer:
            accelerator = _without_filler_ranks(kto_trainer.accelerator, batch.num_active_ranks)
            stack.enter_context(swapped(kto_trainer, accelerator=accelerator))
        *other_results, metrics = loss_func(*args, **kwargs)

    if is_filler:
        # A metric that was reduced holds the other ranks' results. Any other metric holds only the filler's result.
        metrics = dict(metrics)
        for name in metrics:
            if name not in reduced_names:
                metrics[name] = metrics[name].new_zeros(2)
    return *other_results, metrics


def _sum_and_count(mean: Tensor, num_samples: int) -> Tensor:
    """Return [mean * num_samples, num_samples], without leaving the device."""
    mean = mean.float()
    return torch.stack([mean, torch.ones_like(mean)]).flatten() * num_samples


def _without_filler_ranks(accelerator: Any, num_active_ranks: int) -> Overlay:
    """Return a view of KTO's accelerator whose `gather_for_metrics` leaves out the ranks that have no real samples."""
    gather = accelerator.gather_for_metrics

    def gather_from_active_ranks(value: Tensor) -> Tensor:
        values = gather(value)
        if num_active_ranks == 0:  # The result is ignored anyway, and the mean of no values would be NaN.
            return values
        return values[:num_active_ranks]

    return Overlay(accelerator, gather_for_metrics=gather_from_active_ranks)


@PATCH.detects(
    WrongResult(
        topic=Topic.EVALUATION,
        when='Several evaluations, with a validation set whose size is not a multiple of the global batch size, or '
        'with `--eval_iters`',
        consequence='Each evaluation scores different samples, and the best checkpoint is chosen from those losses.',
        severity=Severity.MODERATE,
        remedy=Remedy.NOTHING,
        advice='Do not choose a checkpoint by the logged `eval_loss`. Evaluate the checkpoints again on the same '
        'samples.',
        corrects="this job's evaluation loss and its choice of the best checkpoint",
    )
)
def evaluations_score_different_samples(job: JobFacts) -> str | None:
    coverage = evaluation_coverage.of(job)
    if coverage and coverage.varies:
        return coverage.evidence
    return None


@PATCH.detects(
    WrongResult(
        topic=Topic.EVALUATION,
        when='A validation set whose size is not a multiple of the global batch size, where there is only one '
        'evaluation or the evaluations score the same samples',
        consequence='The evaluation loss leaves out some validation samples, or counts some twice. A validation set '
        'with less than one micro-batch per rank is not evaluated.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="this job's evaluation loss",
    )
)
def evaluation_misses_samples(job: JobFacts) -> str | None:
    coverage = evaluation_coverage.of(job)
    if coverage and not coverage.varies:
        return coverage.evidence
    return None
