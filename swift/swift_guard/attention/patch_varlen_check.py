"""Check the boundaries of packed sequences before they reach a flash-attention kernel.

ms-swift derives `cu_seqlens` from the position ids on the device, which costs three syncs per micro-batch, and nothing
checks the result. A kernel that gets wrong boundaries reads out of bounds or mixes samples.

We run upstream's own function on the host copy of the position ids, check its result, and hand it to upstream in place
of a second computation on the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from swift_guard.attention.varlen import broken_boundary_rule, broken_position_rule
from swift_guard.cluster.identity import rank_name
from swift_guard.common import run_state
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch, imported
from swift_guard.upstream import TRAINER, Arguments, Batch, Original, PackedSeqParams, T, Tensor, Trainer, later_flag

PATCH = Patch(
    group='core',
    fault='Nothing checks the boundaries of packed sequences, and finding them on the device costs three syncs '
    'a micro-batch.',
    retire_when='ms-swift builds and checks them on the host.',
    contract={
        'get_packed_seq_params': 'For each micro-batch it is called on the host first. The call on the device reuses '
        'that result.'
    },
    stops_job='A packed batch has invalid sequence boundaries.',
)
_PREPARES_A_BATCH = PATCH.first_of()
_FINDS_BOUNDARIES = PATCH.first_of()
_FIND_BOUNDARIES = 'swift.megatron.utils.utils:get_packed_seq_params'

_step: ContextVar[int | None] = ContextVar('step', default=None)
_built_on_host: ContextVar[PackedSeqParams] = ContextVar('built_on_host', default=None)


@PATCH.wraps(f'{TRAINER}._prepare_batch')
def note_step(original: Original[T], self: Trainer, *args: object, **kwargs: object) -> T:
    _step.set(self.state.iteration + 1)
    return original(self, *args, **kwargs)


@_PREPARES_A_BATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def check_on_host(original: Original[T], args: Arguments, data: Batch, vp_stage: int | None = None) -> T:
    with _checked_boundaries(args, data) as packed:
        if packed is None or 'num_samples' in data or data.get('seq_lens') is None:
            return original(args, data, vp_stage)
        # Upstream would send the lengths to the device with a blocking copy.
        seq_lens = data.pop('seq_lens')
        packed.seq_lens = packed.cu_seqlens_q.new_tensor(seq_lens).long()
        packed.num_samples = len(seq_lens)
        try:
            return original(args, data, vp_stage)
        finally:
            data['seq_lens'] = seq_lens


@_PREPARES_A_BATCH.wraps(f'{TRAINER}._prepare_batch')
def check_in_the_trainer(original: Original[T], self: Trainer, data: Batch, *args: object, **kwargs: object) -> T:
    """For ms-swift before 4.3, where the trainer prepares the batch itself."""
    _step.set(self.state.iteration + 1)
    with _checked_boundaries(self.args, data):
        return original(self, data, *args, **kwargs)


@_FINDS_BOUNDARIES.wraps(_FIND_BOUNDARIES)
def reuse_host_result(original: Original[T], args: Arguments, position_ids: Tensor) -> T:
    return _host_result_beside(position_ids) or original(args, position_ids)


@_FINDS_BOUNDARIES.wraps(_FIND_BOUNDARIES, 'swift.megatron.trainers.utils:get_packed_seq_params')
def reuse_host_result_without_args(original: Original[T], position_ids: Tensor) -> T:
    """For ms-swift before 4.4."""
    return _host_result_beside(position_ids) or original(position_ids)


def _host_result_beside(position_ids: Tensor) -> PackedSeqParams:
    """Move the checked boundaries to the device of the position ids. Return None if there are none."""
    packed = _built_on_host.get()
    if packed is None:
        return None
    tensors = {name: value for name, value in vars(packed).items() if hasattr(value, 'to')}
    moved = {tensor: tensor.to(position_ids.device, non_blocking=True) for tensor in set(tensors.values())}
    run_state.note_on(moved[packed.cu_seqlens_q]).host_copy = packed.cu_seqlens_q.detach()
    vars(packed).update({name: moved[tensor] for name, tensor in tensors.items()})
    return packed


@contextmanager
def _checked_boundaries(args: Arguments, data: Batch) -> Iterator[PackedSeqParams]:
    """Build and check the batch's boundaries, and let upstream's calls in the block reuse them."""
    positions = data.get('text_position_ids')
    if positions is None:
        positions = data.get('position_ids')
    # Rollout batches arrive on the device, where reading them would add a sync.
    if not args.padding_free or positions is None or positions.device.type != 'cpu':
        yield None
        return
    packed = _build_and_check(args, data, positions)
    token = _built_on_host.set(packed)
    try:
        yield packed
    finally:
        _built_on_host.reset(token)


def _upstream_boundaries(args: Arguments, positions: Tensor) -> PackedSeqParams:
    chosen = _FINDS_BOUNDARIES.chosen
    assert chosen, 'the patch is on only where one of the alternatives matches'
    find = imported(chosen.target)
    return find(args, positions) if chosen.wrapper is reuse_host_result else find(positions)


def _build_and_check(args: Arguments, data: Batch, positions: Tensor) -> PackedSeqParams:
    input_ids = data.get('input_ids')
    tokens = positions.shape[-1] if input_ids is None else input_ids.shape[-1]
    _refuse(broken_position_rule(positions, tokens), data)

    packed = _upstream_boundaries(args, positions)
    length_multiple = 1
    if args.context_parallel_size > 1 and later_flag(args, 'cp_partition_mode') == 'zigzag':
        length_multiple = 2 * args.context_parallel_size
    samples = len(data.get('seq_lens') or ()) or data.get('num_samples', 0)  # the second before ms-swift 4.3
    boundaries = packed.cu_seqlens_q.tolist()
    _refuse(broken_boundary_rule(boundaries, int(packed.max_seqlen_q), tokens, samples, length_multiple), data)
    return packed


def _refuse(rule: str | None, data: Batch) -> None:
    if rule:
        step = f' in step {_step.get()}' if _step.get() else ''
        start = None if data.get('input_ids') is None else data['input_ids'].flatten()[:24].tolist()
        raise SwiftGuardError(
            f'A packed batch{step} on {rank_name()} is invalid: {rule}. Its samples have lengths '
            f'{data.get("seq_lens")}, and its tokens begin {start}. Check any custom template or collator, '
            'or pass --padding_free false --packing false.'
        )
