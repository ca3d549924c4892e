from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from swift_guard import get_device
from swift_guard.common import run_state
from swift_guard.patching import Overlay, Patch, events, user_code
from swift_guard.upstream import TRAINER, Original, PackedSeqParams, T, Tensor, Tensors, Trainer, dist, mpu, torch

_DPO = 'swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer'
_RLHF = 'swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer'
PATCH = Patch(
    group='speed',
    fault='DPO reads the device eight times for each pair, and all-reduces its metrics in every micro-batch, which '
    'makes each rank wait for the longest pair of any.',
    retire_when='ms-swift slices on the host, and reduces the metrics once a step.',
    contract={
        'MegatronDPOTrainer.loss_func': 'The metrics are summed over the ranks only when the step ends. The patch '
        'steps aside if a plugin wraps the step.'
    },
    helped_by={'varlen-check': 'it keeps the boundaries of packed sequences on the host'},
    fault_in={_DPO: 'loss_func', _RLHF: 'get_logps'},
)

_of_this_step: ContextVar[list[Tensor] | None] = ContextVar('of_this_step', default=None)
_deferring: ContextVar[list[Tensor] | None] = ContextVar('deferring', default=None)


def _with_bounds_on_the_host(packed: PackedSeqParams) -> PackedSeqParams:
    """`varlen-check` keeps them. Upstream only slices by them here."""
    bounds = packed and run_state.notes_of(packed.cu_seqlens_q).host_copy
    return packed if bounds is None else Overlay(packed, cu_seqlens_q=bounds)


@PATCH.wraps(f'{_RLHF}.get_logps')
def slice_on_the_host(
    original: Original[T],
    self: Trainer,
    output_tensor: Tensor,
    labels: Tensor,
    packed_seq_params: PackedSeqParams,
    per_token: bool = False,
) -> T:
    packed = packed_seq_params if per_token else _with_bounds_on_the_host(packed_seq_params)
    return original(self, output_tensor, labels, packed, per_token)


@PATCH.wraps(f'{_DPO}.loss_func')
def defer_the_metrics(
    original: Original[T], self: Trainer, output_tensor: Tensor, *, labels: Tensor, packed_seq_params: PackedSeqParams
) -> T:
    pending = _of_this_step.get()
    if pending is None and user_code.in_step(self):
        return original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)
    packed = _with_bounds_on_the_host(packed_seq_params)
    token = _deferring.set(pending)
    try:
        return original(self, output_tensor, labels=labels, packed_seq_params=packed)
    finally:
        _deferring.reset(token)


@PATCH.wraps(f'{TRAINER}._all_reduce_metric')
def keep_for_later(original: Original[Tensors], self: Trainer, metric: Tensors, *args: object, **named: object) -> Any:
    if (pending := _deferring.get()) is None:
        return original(self, metric, *args, **named)
    pending.append(values := torch.stack(list(metric.values())).detach())
    return dict(zip(metric, values, strict=True))  # views, which get the reduced values when the step ends


@PATCH.acts(events.READY.after)
def open_the_group(ready: events.Ready) -> None:
    """Use the data-parallel group once while memory is free, because NCCL allocates its buffers at the first use.

    Upstream first uses the group in the first micro-batch. We would first use it after Adam has allocated its state.
    """
    is_dpo = ready.trainer.args.rlhf_type == 'dpo'
    if is_dpo and mpu.is_pipeline_last_stage(ignore_virtual=True):
        dist.all_reduce(torch.zeros(1, device=get_device()), group=mpu.get_data_parallel_group())


@PATCH.acts(events.STEP.during)
def reduce_once(step: events.Step) -> Iterator[None]:
    trainer = step.trainer
    # A plugin may use the reduced values at once.
    if trainer.args.rlhf_type != 'dpo' or user_code.in_step(trainer):
        yield
        return
    pending: list[Tensor] = []
    token = _of_this_step.set(pending)
    try:
        yield
    finally:
        _of_this_step.reset(token)
    if pending:
        reduced = trainer._all_reduce_metric(dict(enumerate(pending)))
        for own, of_all_ranks in zip(pending, reduced.values(), strict=True):
            own.copy_(of_all_ranks)
