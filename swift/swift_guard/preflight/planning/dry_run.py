"""Build a job's pipeline stages with the trainer of ms-swift, on the meta device and without peer ranks.

Each stage is built in a fork of its own, which plays the first rank of that stage in a fake process group. The fork
changes torch and upstream freely, because it exits afterwards. Start reading at `build_all`.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from swift_guard.audit import live
from swift_guard.common import given
from swift_guard.flags import effects
from swift_guard.patching import swapped
from swift_guard.preflight import processes
from swift_guard.preflight.job import PP, Job
from swift_guard.preflight.planning import inventory, pitfalls
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.sandbox import Sandbox, disable_patches, for_portable_backend
from swift_guard.training import aux_losses
from swift_guard.upstream import Arguments, Batch, Model, ProcessGroup, Trainer, swift, torch

_ASSUMED_SAMPLES = 10**7  # the size of a dataset that was not read: large enough for any batch size
_TRIAL_TOKENS_PER_TP_RANK = 64  # the length of the trial input, where no packed batch decides it


def build(job: Job, sandbox: Sandbox, *, find_fixes: bool = False) -> list[Stage] | Failure:
    """Return what each pipeline stage of the job holds, or the reason why upstream refuses the job.

    With `find_fixes`, the first stage also lists the fixes that matter for the job.
    """
    return build_all([job], sandbox, find_fixes=find_fixes)[0]


def build_all(jobs: list[Job], sandbox: Sandbox, *, find_fixes: bool = False) -> list[list[Stage] | Failure]:
    """Build several jobs, partly in parallel. Return each job's pipeline stages, or its Failure."""
    # Most faults already show on the first stage. The other stages of such a job need not be built.
    first_stages = processes.run([partial(_build_stage, job, 0, find_fixes) for job in jobs], sandbox.log)

    outcomes: list[list[Stage] | Failure] = []
    for job, first_stage in zip(jobs, first_stages, strict=True):
        if isinstance(first_stage, Failure):
            outcomes.append(first_stage)
            continue
        later_stages = processes.run([partial(_build_stage, job, index) for index in range(1, job[PP])], sandbox.log)
        failure = processes.first_failure(later_stages)
        outcomes.append(failure or [first_stage, *later_stages])
    return outcomes


def _build_stage(job: Job, stage_index: int, find_fixes: bool = False) -> Stage:
    """Build one stage, start a step on it, and count what it holds. This function runs in a fork."""
    from swift_guard.portable import cpu_torch

    first_rank = stage_index * job.world_size // max(1, job[PP])
    _join_fake_process_group(job, first_rank)
    _skip_weight_loading()
    disable_patches('placement-audit')

    # The job's real flags are validated, and later decide the memory estimate. But the model can only be built without
    # the flags that need native kernels.
    real_args = _make_arguments(job)
    flag_warnings = list(effects.warnings(given.not_default, real_args))
    args = real_args
    portable = for_portable_backend(job)
    if portable.removed_flags:
        args = _make_arguments(portable.job)
    pipeline = job.pipeline_class(args)

    # `init_iters` works out the number of steps. It reads only the dataset's length, so a range can stand in for it.
    dataset = range(_ASSUMED_SAMPLES if job.samples_per_epoch is None else job.samples_per_epoch)
    args.init_iters(iter(dataset) if args.streaming else dataset, None)
    real_args.train_iters = args.train_iters
    real_args.save_steps = args.save_steps

    args.use_cpu_initialization = False
    with cpu_torch.on_meta():
        trainer = pipeline.prepare_trainer()
    flag_warnings += pitfalls.config_warnings(trainer.config, real_args)
    flag_warnings += aux_losses.warnings(real_args, trainer.config)

    # Some rules are checked only by the pipeline schedule, the collator or a layer's forward pass.
    batch = _start_step(trainer)
    _try_layers(trainer, batch)
    stage = inventory.count_stage(trainer, real_args, flag_warnings)
    if find_fixes:
        stage.fixes = live.fixes_for(swift.utils.check_json_format(vars(real_args)))
    return stage


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def _join_fake_process_group(job: Job, rank: int) -> None:
    """Make this process one rank of the job, in a process group whose collectives return without communicating."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(job.rank_variables(rank))
    dist.init_process_group('fake', store=FakeStore(), rank=rank, world_size=job.world_size)
    original_new_group = dist.new_group

    def new_fake_group(ranks: list[int] | None = None, **_: object) -> object:
        return original_new_group(ranks)  # the other options could ask for a real backend

    def gather_copies(results: list[object], value: object, group: ProcessGroup | None = None) -> None:
        results[:] = [value] * len(results)

    vars(dist).update(
        new_group=new_fake_group,
        all_gather_object=gather_copies,
        all_reduce=_do_nothing,
        broadcast=_do_nothing,
        barrier=_do_nothing,
    )


def _skip_weight_loading() -> None:
    """Stop upstream from downloading, loading or initialising any weight."""
    from mcore_bridge.bridge import GPTBridge
    from mcore_bridge.model.mm_gpts.utils import HuggingFaceVit
    from swift.megatron.trainers import base, rlhf_mixin
    from swift.megatron.utils import utils

    build_tower = HuggingFaceVit.__init__

    def build_tower_on_meta(*args: object, **kwargs: object) -> None:
        with torch.device('meta'):
            build_tower(*args, **kwargs)

    def load_no_checkpoint(*args: object, **kwargs: object) -> int:
        return 0  # the step at which training starts

    HuggingFaceVit.__init__ = build_tower_on_meta
    GPTBridge.load_weights = _do_nothing
    base.BaseMegatronTrainer._initialize_embedding = _do_nothing
    base.load_mcore_checkpoint = load_no_checkpoint
    rlhf_mixin.load_mcore_checkpoint = load_no_checkpoint
    rlhf_mixin.safe_snapshot_download = _do_nothing
    utils.logger.info = _do_nothing


def _make_arguments(job: Job) -> Arguments:
    """Build the arguments object of ms-swift, which validates the flags. Accept flags that need native kernels."""
    from swift_guard.portable import support

    support.refuse_unsupported_flags = _do_nothing
    if job['attention_backend'] in ('flash_2', 'flash_3', 'flash_4'):
        job = job.changed(attention_backend='flash')  # that version need not be installed on this machine
    return job.pipeline_class.args_class(**job.flags)


@contextlib.contextmanager
def _only_upstream_refusals() -> Iterator[None]:
    """Suppress every error in the block, except those that upstream raises on purpose.

    Meta tensors hold no values, so a forward pass soon fails inside torch. A kernel may also be missing on this
    machine. Neither is a fault of the job.
    """
    try:
        yield
    except Exception as error:
        if processes.is_upstream_refusal(error) and not isinstance(error, ImportError):
            raise


class _ReachedForwardPass(Exception):
    """Raised to end the trial step once it has reached its first forward pass without an error."""


def _start_step(trainer: Trainer) -> Batch | None:
    """Run a training step up to its first forward pass. Return the batch for that pass, if one could be made."""
    args = trainer.args
    chunk_count = len(trainer.wrapped_models)  # more than one with virtual pipeline stages
    batch = None

    def make_batch_and_stop(data_iterator: object, model: Model) -> NoReturn:
        nonlocal batch
        with _only_upstream_refusals():
            if args.task_type == 'causal_lm' and args.rlhf_type in (None, 'dpo'):
                batch = _make_trial_batch(trainer, chunk_count)
        raise _ReachedForwardPass

    trainer.forward_step = make_batch_and_stop
    trainer.setup_model_training()
    if args.rank == 0:  # a later stage would first wait for its input
        data_iterator: object = iter(())
        if chunk_count > 1:
            data_iterator = [data_iterator] * chunk_count
        with contextlib.suppress(_ReachedForwardPass):
            trainer.train_step(data_iterator)
    return batch


def _make_trial_batch(trainer: Trainer, chunk_count: int) -> Batch:
    """Encode and collate a micro-batch of very short conversations, as the job would."""
    args = trainer.args
    row: dict[str, object] = {'messages': [{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'b'}]}
    if args.rlhf_type:
        row['rejected_response'] = 'c'
    with swapped(trainer.template, max_length=None):
        sample = trainer.template.encode(row, return_length=True)
    if args.packing:
        sample = [sample]  # a pack is a list of samples

    collated = trainer.data_collator([sample] * args.micro_batch_size)
    virtual_stage = 0 if chunk_count > 1 else None
    return trainer._prepare_batch(collated, virtual_stage)


def _try_layers(trainer: Trainer, batch: Batch | None) -> None:
    """Call the forward pass of one MLP and one attention module of each class, so that their own checks run."""
    args = trainer.args
    packed_seq_params = batch.get('packed_seq_params') if batch else None
    if batch and packed_seq_params:
        tokens = batch['position_ids'].shape[-1]
    else:
        tokens = _TRIAL_TOKENS_PER_TP_RANK * args.tensor_model_parallel_size
    if args.sequence_parallel:
        tokens //= args.tensor_model_parallel_size
    hidden_states = torch.empty(tokens, 1, trainer.config.hidden_size, dtype=args.torch_dtype, device='meta')

    mlp_by_class = {}
    attention_by_class = {}
    for model in trainer.unwrapped_models:
        for layer in inventory.transformer_layers(model):
            mlp_by_class[type(layer.mlp)] = layer.mlp
            attention_by_class[type(layer.self_attention)] = layer.self_attention

    for mlp in mlp_by_class.values():
        with _only_upstream_refusals():
            mlp(hidden_states)
    for attention in attention_by_class.values():
        with _only_upstream_refusals():
            attention(hidden_states, attention_mask=None, packed_seq_params=packed_seq_params)
