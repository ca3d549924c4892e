from contextvars import ContextVar

from swift_guard.attention.varlen import broken_boundary_rule, broken_position_rule
from swift_guard.cluster.identity import rank_name
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, Arguments, Batch, Original, PackedSeqParams, T, Tensor, Trainer, swift

PATCH = Patch(
    fault='Nothing checks the boundaries of packed sequences, and finding them on the device costs three syncs '
    'a micro-batch.',
    retire_when='ms-swift builds and checks them on the host.',
    needs={'swift.megatron.utils': 'get_packed_seq_params'},
)

_step: ContextVar[int | None] = ContextVar('step', default=None)
_built_on_host: ContextVar[PackedSeqParams] = ContextVar('built_on_host', default=None)


@PATCH.wraps(f'{TRAINER}._prepare_batch')
def note_step(original: Original[T], self: Trainer, data: Batch, vp_stage: int | None = None) -> T:
    _step.set(self.state.iteration + 1)
    return original(self, data, vp_stage)


@PATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def check_on_host(original: Original[T], args: Arguments, data: Batch, vp_stage: int | None = None) -> T:
    positions = data.get('position_ids') if data.get('text_position_ids') is None else data['text_position_ids']
    # Rollout batches arrive on the device, where reading them would add a sync.
    if not args.padding_free or positions is None or positions.device.type != 'cpu':
        return original(args, data, vp_stage)
    packed = _checked_params(args, data, positions)
    # Upstream would send the lengths with a blocking copy.
    seq_lens = None if 'num_samples' in data else data.pop('seq_lens', None)
    if seq_lens is not None:
        packed.seq_lens, packed.num_samples = positions.new_tensor(seq_lens).long(), len(seq_lens)
    token = _built_on_host.set(packed)
    try:
        return original(args, data, vp_stage)
    finally:
        _built_on_host.reset(token)
        if seq_lens is not None:
            data['seq_lens'] = seq_lens


@PATCH.wraps('swift.megatron.utils.utils:get_packed_seq_params')
def reuse_host_result(original: Original[T], args: Arguments, position_ids: Tensor) -> T:
    packed = _built_on_host.get()
    if packed is None:
        return original(args, position_ids)
    tensors = {name: value for name, value in vars(packed).items() if hasattr(value, 'to')}
    moved = {tensor: tensor.to(position_ids.device, non_blocking=True) for tensor in set(tensors.values())}
    vars(moved[packed.cu_seqlens_q])['swift_guard_on_the_host'] = packed.cu_seqlens_q.detach()
    vars(packed).update({name: moved[tensor] for name, tensor in tensors.items()})
    return packed


def _checked_params(args: Arguments, data: Batch, positions: Tensor) -> PackedSeqParams:
    tokens = (positions if data.get('input_ids') is None else data['input_ids']).shape[-1]
    _refuse(broken_position_rule(positions, tokens), data)
    packed = swift.megatron.utils.get_packed_seq_params(args, positions)
    zigzag = args.context_parallel_size > 1 and args.cp_partition_mode == 'zigzag'
    samples, multiple = len(data.get('seq_lens') or ()), 2 * args.context_parallel_size if zigzag else 1
    _refuse(broken_boundary_rule(packed.cu_seqlens_q.tolist(), packed.max_seqlen_q, tokens, samples, multiple), data)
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
