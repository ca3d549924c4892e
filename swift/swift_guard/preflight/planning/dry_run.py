"""Build one pipeline stage with upstream's own trainer, on the meta device and with no peers."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from swift_guard.common import given
from swift_guard.flags import effects
from swift_guard.patching import swapped
from swift_guard.preflight import forks
from swift_guard.preflight.job import PP, Job
from swift_guard.preflight.planning import inventory
from swift_guard.preflight.sandbox import Sandbox, for_the_portable_backend, switch_off
from swift_guard.upstream import Arguments, Model, ProcessGroup, Trainer, torch

_MANY_SAMPLES = 10**7


class _Reached(Exception):
    """Nothing was refused on the way here."""


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _join_a_fake_process_group(job: Job, rank: int) -> None:
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(job.rank_variables(rank))
    dist.init_process_group('fake', store=FakeStore(), rank=rank, world_size=job.world_size)
    new_group = dist.new_group

    def gather_own(gathered: list[object], own: object, group: ProcessGroup | None = None) -> None:
        gathered[:] = [own] * len(gathered)

    vars(dist).update(new_group=lambda ranks=None, **_: new_group(ranks), all_gather_object=gather_own)
    vars(dist).update(all_reduce=_nothing, broadcast=_nothing, barrier=_nothing)


def _leave_out_the_weights() -> None:
    from mcore_bridge.bridge import GPTBridge
    from mcore_bridge.model.mm_gpts.utils import HuggingFaceVit
    from swift.megatron.trainers import base, rlhf_mixin
    from swift.megatron.utils import utils

    build_tower = HuggingFaceVit.__init__

    def build_tower_on_meta(*args: object, **kwargs: object) -> None:
        with torch.device('meta'):
            build_tower(*args, **kwargs)

    HuggingFaceVit.__init__ = build_tower_on_meta
    GPTBridge.load_weights = _nothing
    base.BaseMegatronTrainer._initialize_embedding = _nothing
    base.load_mcore_checkpoint = rlhf_mixin.load_mcore_checkpoint = lambda *args, **kwargs: 0
    rlhf_mixin.safe_snapshot_download = _nothing
    utils.logger.info = _nothing


def _arguments(job: Job) -> Arguments:
    """With the job's own flags, whichever kernels they need."""
    from swift_guard.portable import support

    support.refuse_unsupported_flags = _nothing
    backend = 'flash' if job['attention_backend'] in ('flash_2', 'flash_3', 'flash_4') else None
    return job.pipeline.args_class(**job.changed(**({'attention_backend': backend} if backend else {})).flags)


@contextlib.contextmanager
def _only_refusals() -> Iterator[None]:
    """Meta tensors hold no values, so a forward pass soon fails in torch. That is no fault of the job.

    Nor is a kernel that this machine lacks.
    """
    try:
        yield
    except Exception as error:
        if forks.is_a_refusal(error) and not isinstance(error, ImportError):
            raise


def _start_a_step(trainer: Trainer) -> None:
    """Some rules are checked only by the schedule, the collator or a layer's forward pass."""
    args, batches = trainer.args, []
    turns = [{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'b'}]

    def stop_with_a_batch(data_iterator: object, model: Model) -> NoReturn:
        with _only_refusals():
            if args.task_type == 'causal_lm' and args.rlhf_type in (None, 'dpo'):
                rejected = {'rejected_response': 'c'} if args.rlhf_type else {}
                with swapped(trainer.template, max_length=None):
                    row = trainer.template.encode({'messages': turns, **rejected}, return_length=True)
                rows = [[row] if args.packing else row] * args.micro_batch_size
                batches.append(trainer._prepare_batch(trainer.data_collator(rows), 0 if chunks > 1 else None))
        raise _Reached

    chunks, trainer.forward_step = len(trainer.wrapped_models), stop_with_a_batch
    trainer.setup_model_training()
    if args.rank == 0:  # the other stages would first wait for their input
        with contextlib.suppress(_Reached):
            trainer.train_step([iter(())] * chunks if chunks > 1 else iter(()))
    packed = batches[0].get('packed_seq_params') if batches else None
    tokens = batches[0]['position_ids'].shape[-1] if packed else 64 * args.tensor_model_parallel_size
    tokens //= args.tensor_model_parallel_size if args.sequence_parallel else 1
    hidden = torch.empty(tokens, 1, trainer.config.hidden_size, dtype=args.torch_dtype, device='meta')
    layers = list(itertools.chain.from_iterable(map(inventory.layers_of, trainer.unwrapped_models)))
    for mlp in {type(layer.mlp): layer.mlp for layer in layers}.values():
        with _only_refusals():
            mlp(hidden)
    for attention in {type(layer.self_attention): layer.self_attention for layer in layers}.values():
        with _only_refusals():
            attention(hidden, attention_mask=None, packed_seq_params=packed)


def _build(job: Job, stage: int) -> inventory.Stage:
    from swift_guard.portable import cpu_torch

    _join_a_fake_process_group(job, stage * job.world_size // max(1, job[PP]))
    _leave_out_the_weights()
    switch_off('placement-audit')
    args = native_args = _arguments(job)
    idle_flags = list(effects.warnings(given.not_default, args))
    portable, left_out = for_the_portable_backend(job)
    if left_out:
        args = _arguments(portable)
    pipeline = job.pipeline(args)
    rows = range(_MANY_SAMPLES if job.samples is None else job.samples)  # only the dataset's length is asked
    args.init_iters(iter(rows) if args.streaming else rows, None)
    native_args.train_iters, native_args.save_steps = args.train_iters, args.save_steps
    args.use_cpu_initialization = False
    with cpu_torch.on_meta():
        trainer = pipeline.prepare_trainer()
    _start_a_step(trainer)
    return inventory.take(trainer, native_args, idle_flags)


def stages_of(jobs: list[Job], sandbox: Sandbox) -> list[list[inventory.Stage] | forks.Failure]:
    """For each job, what its stages hold or why upstream refuses it."""
    # Most faults show on the first stage, which spares building the others.
    firsts = forks.run([partial(_build, job, 0) for job in jobs], sandbox.log)
    results: list[Any] = []
    for job, first in zip(jobs, firsts, strict=True):
        later = [] if isinstance(first, forks.Failure) else range(1, job[PP])
        stages = [first, *forks.run([partial(_build, job, stage) for stage in later], sandbox.log)]
        results.append(forks.first_failure(stages) or stages)
    return results
