from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import warn_once
from swift_guard.patching import Overlay, Patch, events, swapped, user_code
from swift_guard.training import rounds
from swift_guard.training.rounds import Batches, Share
from swift_guard.upstream import (
    ROLLOUT_METHODS,
    TRAINER,
    Arguments,
    Dataset,
    Model,
    Original,
    Tensors,
    Trainer,
    dist,
    mpu,
    torch,
)

_ARGUMENTS = 'swift.megatron.arguments.megatron_args:MegatronArguments'
PATCH = Patch(
    group='results',
    fault='An evaluation scores whole global batches from wherever the last one stopped, so each sees other rows, some '
    'twice and some never, and a small validation set is skipped. The best checkpoint is chosen from these losses.',
    retire_when='ms-swift scores each validation row once.',
    contract={
        'args.eval_iters': 'The number of evaluation rounds is rounded up, not down.',
        'val_data_iterator': 'The validation iterator ends with filler batches that count for nothing. The patch '
        "steps aside for a plugin's code in the loader, the iterators, `evaluate` or the step.",
    },
    changes_numbers='The evaluation loss, and so the choice of the best checkpoint.',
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
# This patch bypasses upstream's validation loader, and changes how the metrics are reduced.
_EVALUATION_PATH = (
    '_prepare_dataloader',
    '_create_dataloader',
    *user_code.ITERATOR_PATH,
    'evaluate',
    '_aggregated_metrics',
)


class _Validation(NamedTuple):
    """The job's own validation set. A plugin may evaluate on others too."""

    dataset: Dataset
    upstream_eval_iters: int


_validation = _Validation(None, 0)


@PATCH.wraps(f'{_ARGUMENTS}.init_iters')
def count_every_row(original: Original[None], self: Arguments, train_dataset: Dataset, val_dataset: Dataset) -> None:
    global _validation
    limit = self.eval_iters
    original(self, train_dataset, val_dataset)
    _validation = _Validation(val_dataset, self.eval_iters)
    if self.rlhf_type not in ROLLOUT_METHODS and hasattr(val_dataset, '__len__'):
        needed = -(-len(val_dataset) // self.global_batch_size)
        self.eval_iters = needed if limit < 0 else min(limit, needed)


@PATCH.wraps(f'{TRAINER}._prepare_data_iterator')
def deal_the_rows(
    original: Original[Any],
    self: Trainer,
    train_dataset: Dataset,
    val_dataset: Dataset = None,
    *others: object,
    **options: object,
) -> Any:
    args = self.args
    is_the_jobs_own = val_dataset is not None and val_dataset is _validation.dataset
    if not is_the_jobs_own or args.rlhf_type in ROLLOUT_METHODS or not args.eval_iters:
        return original(self, train_dataset, val_dataset, *others, **options)
    if plugin := user_code.in_step(self, also=_EVALUATION_PATH):
        if is_rank_zero():
            warn_once(
                f'Evaluation runs as in unpatched ms-swift, because {plugin} takes part in it. It scores full global '
                'batches, so some validation samples may count twice or not at all.'
            )
        args.eval_iters = _validation.upstream_eval_iters
        return original(self, train_dataset, val_dataset, *others, **options)
    rank, ranks = mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()
    size, limit = args.micro_batch_size, args.eval_iters * args.global_batch_size
    if sized := hasattr(val_dataset, '__len__'):
        count = min(limit, len(val_dataset))
    else:
        state = run_state.of(self)
        if state.streamed_validation is None:  # once for all virtual stages
            state.streamed_validation = rounds.own_rows(val_dataset, limit, size, rank, ranks)
        kept, count = state.streamed_validation
    args.eval_iters = -(-count // args.global_batch_size)
    compares = args.task_type not in ('causal_lm', 'seq_cls')
    dealt = rounds.deal(count, size, ranks, no_filler=compares and sized)
    dealt += [[range(0)] * ranks] * (args.eval_iters * args.num_microbatches - len(dealt))
    own = [list(each[rank]) or [rounds.FILLER] for each in dealt]
    if sized:
        loader = self._create_dataloader(rounds.Steady(val_dataset), own)
    else:
        rows: Dataset = rounds.Kept(kept)
        loader = torch.utils.data.DataLoader(rows, batch_sampler=own, collate_fn=self.data_collator)
    shares = [Share(len(each[rank]), sum(map(bool, each))) for each in dealt]
    return original(self, train_dataset, None, *others, **options)[0], Batches(
        self.cyclic_iter(loader, use_origin_cyclic=True), shares
    )


@PATCH.acts(events.EVALUATE.during)
def weigh_by_rows(call: events.TrainerCall) -> Iterator[None]:
    trainer = call.trainer
    forward_step = trainer.forward_step

    def weighed(data_iterator: object, model: Model) -> object:
        output, loss_func = forward_step(data_iterator, model)
        if isinstance(data_iterator, Batches):  # a plugin may evaluate on batches of its own
            loss_func = partial(_loss, trainer, data_iterator.share, loss_func)
        return output, loss_func

    with swapped(trainer, forward_step=weighed):
        yield


def _loss(trainer: Trainer, share: Share, loss_func: Original[Any], *args: object, **kwargs: object) -> object:
    """Upstream adds up a metric that is a sum and a count, and averages any other over micro-batches and ranks."""
    reduce = trainer._all_reduce_metric
    reduced: set[str] = set()

    def as_sums(metric: Tensors, reduction: object = dist.ReduceOp.AVG, group: object = None) -> Tensors:
        reduced.update(metric)
        if reduction == dist.ReduceOp.SUM:
            return reduce({name: value * bool(share.rows) for name, value in metric.items()}, reduction, group)
        pairs = {name: torch.stack([mean.float(), torch.ones_like(mean.float())]) for name, mean in metric.items()}
        return reduce({name: pair.flatten() * share.rows for name, pair in pairs.items()}, dist.ReduceOp.SUM, group)

    with ExitStack() as stack:
        stack.enter_context(swapped(trainer, _all_reduce_metric=as_sums))
        if not share.rows and getattr(trainer, 'eval_metrics', None):  # rerankers and embeddings collect their scores
            stack.enter_context(swapped(trainer.eval_metrics, update=lambda *scores: None))
        if kto := getattr(trainer, 'dummy_kto_trainer', None):  # its estimate of the divergence spans the ranks
            gather = kto.accelerator.gather_for_metrics
            busy = Overlay(kto.accelerator, gather_for_metrics=lambda own: gather(own)[: share.busy_ranks or None])
            stack.enter_context(swapped(kto, accelerator=busy))
        *others, metrics = loss_func(*args, **kwargs)
    if not share.rows:
        metrics = {name: value if name in reduced else value.new_zeros(2) for name, value in metrics.items()}
    return *others, metrics
