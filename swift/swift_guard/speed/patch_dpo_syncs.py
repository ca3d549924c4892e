"""dpo-syncs: remove DPO's device syncs for each pair, and its all-reduce in each micro-batch.

Upstream: in a padding-free batch, `MegatronRLHFTrainer.get_logps` slices out each sequence with boundaries that are on
the device. `MegatronDPOTrainer.loss_func` then all-reduces its metrics over the data-parallel ranks.

Problem: each slice reads two boundaries from the device, which makes eight syncs per pair. The all-reduce makes every
rank wait for the slowest rank in each micro-batch, and not just once per step. Steps are slower than they need to be.

Fix: slice with the copy of the boundaries that varlen-check keeps on the host, and all-reduce the metrics of all
micro-batches together when the step ends. The gradients and the weights stay the same, bit for bit.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from swift_guard import get_device
from swift_guard.common import run_state
from swift_guard.patching import Overlay, Patch, events, user_code
from swift_guard.upstream import TRAINER, Original, PackedSeqParams, T, Tensor, Tensors, Trainer, dist, mpu, torch

_DPO_TRAINER = 'swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer'
_RLHF_TRAINER = 'swift.megatron.trainers.rlhf_mixin:MegatronRLHFTrainer'

PATCH = Patch(
    group='speed',
    fault='DPO reads from the device eight times per pair. It also all-reduces its metrics in every micro-batch, which '
    'makes each rank wait for the rank with the longest pair.',
    retire_when='ms-swift slices with boundaries on the host, and reduces the metrics once per step.',
    contract={
        'MegatronDPOTrainer.loss_func': 'The metrics are reduced over the ranks only when the step ends. The patch '
        'leaves this function as it is if a plugin wraps the step.'
    },
    helped_by={'varlen-check': 'it keeps the boundaries of packed sequences on the host'},
    fault_in={_DPO_TRAINER: 'loss_func', _RLHF_TRAINER: 'get_logps'},
)

# The current step's metrics that still have to be reduced, with one tensor per micro-batch. None outside such a step.
_pending_in_step: ContextVar[list[Tensor] | None] = ContextVar('pending_in_step', default=None)
# The same list, but only inside DPO's `loss_func`. All other calls of `_all_reduce_metric` must reduce at once.
_pending_in_loss: ContextVar[list[Tensor] | None] = ContextVar('pending_in_loss', default=None)


def _with_host_boundaries(packed: PackedSeqParams) -> PackedSeqParams:
    """Return a view of `packed` whose boundaries are on the host, for code that only slices with them."""
    if packed is None:
        return packed
    host_boundaries = run_state.notes_of(packed.cu_seqlens_q).host_copy
    if host_boundaries is None:
        return packed
    return Overlay(packed, cu_seqlens_q=host_boundaries)


@PATCH.wraps(f'{_RLHF_TRAINER}.get_logps')
def slice_with_host_boundaries(
    original: Original[T],
    self: Trainer,
    output_tensor: Tensor,
    labels: Tensor,
    packed_seq_params: PackedSeqParams,
    per_token: bool = False,
) -> T:
    """Make upstream sum each packed sequence's log-probabilities with a CPU copy of the sequence boundaries."""
    if not per_token:
        packed_seq_params = _with_host_boundaries(packed_seq_params)
    return original(self, output_tensor, labels, packed_seq_params, per_token)


@PATCH.wraps(f'{_DPO_TRAINER}.loss_func')
def compute_loss_without_syncs(
    original: Original[T], self: Trainer, output_tensor: Tensor, *, labels: Tensor, packed_seq_params: PackedSeqParams
) -> T:
    """Run DPO's loss with a CPU copy of the sequence boundaries. In a training step, defer its metrics' all-reduce."""
    pending = _pending_in_step.get()
    if pending is None and user_code.in_step(self):
        return original(self, output_tensor, labels=labels, packed_seq_params=packed_seq_params)
    packed = _with_host_boundaries(packed_seq_params)
    token = _pending_in_loss.set(pending)
    try:
        return original(self, output_tensor, labels=labels, packed_seq_params=packed)
    finally:
        _pending_in_loss.reset(token)


@PATCH.wraps(f'{TRAINER}._all_reduce_metric')
def defer_reduction(original: Original[Tensors], self: Trainer, metric: Tensors, *args: object, **named: object) -> Any:
    """Inside DPO's loss, keep the metrics for the end of the step instead of reducing them."""
    pending = _pending_in_loss.get()
    if pending is None:
        return original(self, metric, *args, **named)
    values = torch.stack(list(metric.values())).detach()
    pending.append(values)
    # The returned tensors are views of `values`, so they get the reduced values when the step ends.
    return dict(zip(metric, values, strict=True))


@PATCH.acts(events.READY.after)
def warm_up_data_parallel_group(ready: events.Ready) -> None:
    """Use the data-parallel group once while memory is free, because NCCL allocates its buffers at the first use.

    Upstream first uses the group in the first micro-batch. We would first use it after Adam has allocated its state.
    """
    is_dpo = ready.trainer.args.rlhf_type == 'dpo'
    if is_dpo and mpu.is_pipeline_last_stage(ignore_virtual=True):
        dist.all_reduce(torch.zeros(1, device=get_device()), group=mpu.get_data_parallel_group())


@PATCH.acts(events.STEP.during)
def reduce_metrics_once_per_step(step: events.Step) -> Iterator[None]:
    """Collect the metrics of a DPO step's micro-batches, and reduce them all in one collective."""
    trainer = step.trainer
    # A plugin in the step may use the reduced values at once.
    if trainer.args.rlhf_type != 'dpo' or user_code.in_step(trainer):
        yield
        return
    pending: list[Tensor] = []
    token = _pending_in_step.set(pending)
    try:
        yield
    finally:
        _pending_in_step.reset(token)
    if pending:
        reduced = trainer._all_reduce_metric(dict(enumerate(pending)))
        for local_values, reduced_values in zip(pending, reduced.values(), strict=True):
            local_values.copy_(reduced_values)
