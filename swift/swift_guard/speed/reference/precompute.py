"""Run DPO's reference model over the data before training, and collect its log-probabilities in a table.

The work is done in steps of `num_microbatches` micro-batches, through Megatron's own pipeline schedule. All ranks take
each decision together, because a rank that skipped a step alone would leave the others waiting in a collective.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from swift_guard import get_device
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.speed.reference import stored_reference
from swift_guard.speed.reference.stored_reference import PAIR_KEYS, Table
from swift_guard.upstream import Arguments, Batch, Dataset, Model, Trainer, mcore, mpu

STEPS_BETWEEN_WRITES = 500  # a job that is killed loses at most this many steps of precomputing

# This rank's micro-batches, each as a list of dataset indices.
IndexBatches = list[list[int]]


class PreparedBatch(NamedTuple):
    """A micro-batch on the device, ready for a forward pass."""

    policy: Model  # without its wrappers for data parallelism and precision
    inputs: Batch
    pair_keys: list[str]


def take_batch(trainer: Trainer, batches: object, model: Model) -> PreparedBatch:
    """Fetch the next micro-batch, and separate the model's inputs from the keys of the pairs."""
    policy = mcore.utils.get_attr_wrapped_model(model, 'get_input_tensor', return_model_obj=True)
    inputs = dict(trainer.get_batch(batches, policy.vp_stage))
    inputs.pop('loss_scale', None)  # upstream's DPO drops it too
    pair_keys = inputs.pop(PAIR_KEYS)
    return PreparedBatch(policy, inputs, pair_keys)


def _add_remaining_samples(batches: IndexBatches, dataset_size: int, args: Arguments) -> IndexBatches:
    """Return `batches`, followed by this rank's share of the samples that are in no rank's `batches`."""
    group = mpu.get_data_parallel_group()
    batch_size = args.micro_batch_size
    covered = set()
    for batches_of_rank in all_gather_objects(batches, group):
        for batch in batches_of_rank:
            covered.update(batch)
    remaining = [index for index in range(dataset_size) if index not in covered]

    # Fill up with the first sample, so that all ranks get the same number of full micro-batches.
    remaining += [0] * (-len(remaining) % (batch_size * group.size()))
    of_this_rank = remaining[group.rank() :: group.size()]
    extra_batches = [of_this_rank[start : start + batch_size] for start in range(0, len(of_this_rank), batch_size)]
    return [*batches, *extra_batches]


def _training_batches(trainer: Trainer, dataset: Dataset) -> IndexBatches:
    """Return micro-batches that cover every sample that the rest of the training can use.

    The coming epoch keeps the sampler's own micro-batches. The rounding is then the same as in training, so that the
    first step finds the policy and the reference exactly equal.
    """
    args = trainer.args
    batches_to_train = (args.train_iters - trainer.state.iteration) * args.num_microbatches
    train_loader = trainer._prepare_dataloader(dataset)[0]
    batches = list(itertools.islice(train_loader.batch_sampler, batches_to_train))
    ends_within_epoch = len(batches) == batches_to_train
    # A lazy dataset replaces a sample that cannot be encoded with a random other one, so it may use any sample.
    if ends_within_epoch and not args.lazy_tokenize:
        return batches
    return _add_remaining_samples(batches, len(dataset), args)


def _load_steps(trainer: Trainer, work: list[tuple[Dataset, IndexBatches]]) -> Iterator[list[Batch]]:
    """Load each dataset's micro-batches, and yield `num_microbatches` of them at a time."""
    count = trainer.args.num_microbatches
    for dataset, index_batches in work:
        filler = index_batches[:1] * (-len(index_batches) % count)  # repeats the first batch to complete the last step
        batches = iter(trainer._create_dataloader(dataset, index_batches + filler))
        while True:
            step = list(itertools.islice(batches, count))
            if not step:
                break
            yield step


def _run_reference(trainer: Trainer, step: list[Batch]) -> Table:
    """Run the reference on one step's micro-batches. The result is empty except on the last pipeline stage."""

    def forward_step(batches: object, model: Model) -> tuple[Tensor, object]:
        """Run the reference in place of the policy, which is the model that Megatron's schedule passes in."""
        policy, inputs, pair_keys = take_batch(trainer, batches, model)

        def collect_logps(losses: Tensor) -> tuple[Tensor, object]:
            """Act as the loss function, whose second result Megatron returns for each micro-batch."""
            logps = trainer.get_logps(losses, inputs['labels'], inputs.get('packed_seq_params'))
            # A batch holds all chosen responses, and then all rejected ones.
            logps_by_pair = map(tuple, logps.view(2, -1).T.tolist())
            return losses.new_zeros(()), zip(pair_keys, logps_by_pair, strict=True)

        with trainer.null_ref_context() as references:
            reference = references[policy.vp_stage or 0]
            reference.set_input_tensor(policy.get_input_tensor())
            return reference(**inputs), collect_logps

    args = trainer.args
    # Each virtual stage gets copies of the batches, because preparing a batch changes it.
    iterators = [map(dict, step) for _ in trainer.wrapped_models]
    run_schedule = mcore.pipeline_parallel.get_forward_backward_func()
    with torch.no_grad():
        results = run_schedule(
            forward_step_func=forward_step,
            data_iterator=iterators,
            model=trainer.wrapped_models,
            forward_only=True,
            num_microbatches=len(step),
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
        )
    return dict(itertools.chain.from_iterable(results))


def _load_stored_table(args: Arguments, file_name: str) -> Table:
    """Read the table from the output folder, and from the run folder of the checkpoint that the job resumes.

    Rank 0 reads the files and broadcasts the table, so no other rank needs to see those folders.
    """
    folders = {Path(args.output_dir)}
    if not args.finetune:
        for checkpoint in (args.mcore_model, args.mcore_adapter, args.model, *args.adapters):
            if checkpoint:
                folders.add(Path(checkpoint).parent)
    table: Table = {}
    if is_rank_zero():
        for folder in folders:
            table.update(stored_reference.read(folder / file_name))
    message = [table]
    dist.broadcast_object_list(message, 0)
    return message[0]


def _on_any_rank(condition: bool) -> bool:
    """Return whether the condition is true on any rank. Every rank must call this."""
    count = torch.tensor([float(condition)], device=get_device())
    dist.all_reduce(count)
    return bool(count)


def _has_unknown_pair(step: list[Batch], table: Table) -> bool:
    pair_keys = itertools.chain.from_iterable(batch[PAIR_KEYS] for batch in step)
    return any(key not in table for key in pair_keys)


def _add_missing(table: Table, entries: Table) -> None:
    """Add entries to a table. A pair that is in the table already keeps its first values."""
    for key, logps in entries.items():
        table.setdefault(key, logps)


def _share_and_write(table: Table, new_entries: Table, path: Path) -> None:
    """Add all ranks' new log-probabilities to every rank's table, and write it to `path`. All ranks must call this."""
    # The tensor- and context-parallel ranks of a replica have the same entries, so only the first one sends them.
    is_sender = mpu.get_tensor_model_parallel_rank() == 0 and mpu.get_context_parallel_rank() == 0
    for entries_of_rank in all_gather_objects(new_entries if is_sender else {}):
        _add_missing(table, entries_of_rank)
    new_entries.clear()
    if is_rank_zero():
        stored_reference.write(path, table)


def fill_table(trainer: Trainer, train: Dataset, validation: Dataset, must_stop: Callable[[], bool]) -> Table | None:
    """Return the reference's log-probabilities of all pairs that the job needs, and store them in the output folder.

    Return None if `must_stop()` became true on any rank. The results up to that point are stored all the same.
    """
    from tqdm import tqdm

    args = trainer.args
    file_name = stored_reference.file_name(stored_reference.reference_digest(trainer))
    path = Path(args.output_dir, file_name)
    table = _load_stored_table(args, file_name)
    reused = len(table)

    work = [(train, _training_batches(trainer, train))]
    if args.eval_iters:
        work.append((validation, _add_remaining_samples([], len(validation), args)))
    step_count = sum(math.ceil(len(batches) / args.num_microbatches) for _, batches in work)
    steps = tqdm(_load_steps(trainer, work), desc='Reference', total=step_count, disable=not is_rank_zero())

    new_entries: Table = {}  # computed on this rank, and not yet shared
    for number, step in enumerate(steps, 1):
        if _on_any_rank(_has_unknown_pair(step, table)):
            _add_missing(new_entries, _run_reference(trainer, step))
        if number % STEPS_BETWEEN_WRITES == 0 and _on_any_rank(bool(new_entries)):
            _share_and_write(table, new_entries, path)
        if _on_any_rank(must_stop()):
            _share_and_write(table, new_entries, path)
            return None
    _share_and_write(table, new_entries, path)
    if is_rank_zero():
        logger.info(f'Reference log-probabilities: {len(table) - reused:,} pairs computed, {reused:,} reused.')
    return table
