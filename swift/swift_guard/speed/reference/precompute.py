"""Run DPO's reference over the data before training, and train from what it said."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from swift_guard import get_device
from swift_guard.cluster.barrier import gathered
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.speed.reference import stored_reference
from swift_guard.speed.reference.stored_reference import KEYS, Table
from swift_guard.upstream import Arguments, Batch, Dataset, Model, Trainer, mcore, mpu

STEPS_BETWEEN_WRITES = 500


def _with_the_other_rows(first: list[list[int]], rows: int, args: Arguments) -> list[list[int]]:
    """Adds this rank's share of the rows that no rank has in `first`."""
    group, size = mpu.get_data_parallel_group(), args.micro_batch_size
    seen = {row for batches in gathered(first, group) for batch in batches for row in batch}
    others = [row for row in range(rows) if row not in seen]
    others += [0] * (-len(others) % (size * group.size()))
    own = others[group.rank() :: group.size()]
    return [*first, *(own[start : start + size] for start in range(0, len(own), size))]


def _training_rows(trainer: Trainer, dataset: Dataset) -> list[list[int]]:
    """The coming epoch in its own micro-batches, so that the first step finds policy and reference exactly equal."""
    args = trainer.args
    needed = (args.train_iters - trainer.state.iteration) * args.num_microbatches
    epoch = list(itertools.islice(trainer._prepare_dataloader(dataset)[0].batch_sampler, needed))
    # A lazy dataset answers for a bad row with any other.
    return epoch if len(epoch) == needed and not args.lazy_tokenize else _with_the_other_rows(epoch, len(dataset), args)


def _steps(trainer: Trainer, dataset: Dataset, rows: list[list[int]]) -> Iterator[list[Batch]]:
    count = trainer.args.num_microbatches
    batches = iter(trainer._create_dataloader(dataset, rows + rows[:1] * (-len(rows) % count)))
    while step := list(itertools.islice(batches, count)):
        yield step


def take_batch(trainer: Trainer, batches: object, model: Model) -> tuple[Model, Batch, list[str]]:
    policy = mcore.utils.get_attr_wrapped_model(model, 'get_input_tensor', return_model_obj=True)
    inputs = {key: value for key, value in trainer.get_batch(batches, policy.vp_stage).items() if key != 'loss_scale'}
    return policy, inputs, inputs.pop(KEYS)


def _ask_the_reference(trainer: Trainer, step: list[Batch]) -> Table:
    """Empty except on the last stage."""

    def forward(batches: object, model: Model) -> tuple[Tensor, object]:
        policy, inputs, keys = take_batch(trainer, batches, model)

        def by_pair(losses: Tensor) -> tuple[Tensor, object]:
            logps = trainer.get_logps(losses, inputs['labels'], inputs.get('packed_seq_params'))
            return losses.new_zeros(()), zip(keys, map(tuple, logps.view(2, -1).T.tolist()), strict=True)

        with trainer.null_ref_context() as references:
            reference = references[policy.vp_stage or 0]
            reference.set_input_tensor(policy.get_input_tensor())
            return reference(**inputs), by_pair

    args, chunks = trainer.args, [map(dict, step) for _ in trainer.wrapped_models]  # preparing a batch changes it
    sizes = {'num_microbatches': len(step), 'seq_length': args.seq_length, 'micro_batch_size': args.micro_batch_size}
    with torch.no_grad():
        answers = mcore.pipeline_parallel.get_forward_backward_func()(
            forward_step_func=forward, data_iterator=chunks, model=trainer.wrapped_models, forward_only=True, **sizes
        )
    return dict(itertools.chain.from_iterable(answers))


def _stored(args: Arguments, name: str) -> Table:
    """From this run's folder, and from that of the checkpoint it resumes. Only rank 0 needs to see them."""
    checkpoints = [] if args.finetune else [args.mcore_model, args.mcore_adapter, args.model, *args.adapters]
    folders = {Path(args.output_dir), *(Path(each).parent for each in checkpoints if each)}
    tables = [stored_reference.read(folder / name) for folder in folders if is_rank_zero()]
    shared = [{key: logps for table in tables for key, logps in table.items()}]
    dist.broadcast_object_list(shared, 0)
    return shared[0]


def _anyone(wants: bool) -> bool:
    votes = torch.tensor([float(wants)], device=get_device())
    dist.all_reduce(votes)
    return bool(votes)


def fill_table(trainer: Trainer, train: Dataset, validation: Dataset, must_stop: Callable[[], bool]) -> Table | None:
    """None if `must_stop` was true on any rank. What was computed by then is stored."""
    from tqdm import tqdm

    args, name = trainer.args, stored_reference.file_name(stored_reference.reference_digest(trainer))
    table = _stored(args, name)
    fresh: Table = {}
    reused, speaks = len(table), mpu.get_tensor_model_parallel_rank() == mpu.get_context_parallel_rank() == 0
    work = [(train, _training_rows(trainer, train))]
    work += [(validation, _with_the_other_rows([], len(validation), args))] if args.eval_iters else []

    def share_and_write() -> None:
        for theirs in gathered(fresh if speaks else {}):
            table.update({key: logps for key, logps in theirs.items() if key not in table})
        fresh.clear()
        if is_rank_zero():
            stored_reference.write(Path(args.output_dir, name), table)

    steps = itertools.chain.from_iterable(_steps(trainer, dataset, rows) for dataset, rows in work)
    total = sum(-(-len(rows) // args.num_microbatches) for _, rows in work)
    for number, step in enumerate(tqdm(steps, 'Reference', total, disable=not is_rank_zero()), 1):
        if _anyone(any(key not in table for batch in step for key in batch[KEYS])):
            fresh.update({key: logps for key, logps in _ask_the_reference(trainer, step).items() if key not in fresh})
        if number % STEPS_BETWEEN_WRITES == 0 and _anyone(bool(fresh)):
            share_and_write()
        if _anyone(must_stop()):
            share_and_write()
            return None
    share_and_write()
    if is_rank_zero():
        logger.info(f'Reference log-probabilities: {len(table) - reused:,} pairs computed, {reused:,} reused.')
    return table
