"""varlen-check: check the boundaries of packed sequences before they reach a flash-attention kernel.

Upstream: `prepare_batch` moves a micro-batch to the device. It then calls `get_packed_seq_params`, which derives the
sequence boundaries (`cu_seqlens`) from the position ids.

Problem: nothing checks the boundaries. A kernel that gets wrong ones reads out of bounds, or lets one sample attend to
another without any error. Deriving them on the device also costs three device syncs per micro-batch.

Fix: before the batch is moved, call `get_packed_seq_params` on the host copy of the position ids, and check the result.
When upstream then calls the function on the device, return a device copy of that result instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from swift_guard.attention.varlen import find_boundary_error, find_position_error
from swift_guard.cluster.identity import rank_name
from swift_guard.common import run_state
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch, imported
from swift_guard.upstream import (
    TRAINER,
    Arguments,
    Batch,
    Original,
    PackedSeqParams,
    T,
    Tensor,
    Trainer,
    later_flag,
    torch,
)

PATCH = Patch(
    group='core',
    fault='Nothing checks the boundaries of packed sequences, so wrong ones reach the attention kernel. Deriving '
    'them on the device also costs three device syncs per micro-batch.',
    retire_when='ms-swift builds and checks the boundaries on the host.',
    contract={
        'get_packed_seq_params': 'For each micro-batch, the function is first called on the host. The later call on '
        'the device reuses that result.'
    },
    stops_job='A packed batch has invalid sequence boundaries.',
)

# Both of upstream's functions have changed between releases, so each has two wrappers. The first that matches is used.
_PREPARE_BATCH_WRAPPERS = PATCH.first_of()
_PACKED_SEQ_PARAMS_WRAPPERS = PATCH.first_of()
_GET_PACKED_SEQ_PARAMS = 'swift.megatron.utils.utils:get_packed_seq_params'

_TOKENS_TO_SHOW = 24  # how many token ids the error message lists, so that the user can find the sample

# The step that the error message names.
_current_step: ContextVar[int | None] = ContextVar('current_step', default=None)
# The checked boundaries of the batch that upstream is preparing now. At any other time, the value is None.
_checked_params: ContextVar[PackedSeqParams | None] = ContextVar('checked_params', default=None)


# Part 1: before upstream prepares a batch, build its boundaries on the host and check them.


@PATCH.wraps(f'{TRAINER}._prepare_batch')
def remember_step(original: Original[T], self: Trainer, *args: object, **kwargs: object) -> T:
    """Remember the step for the error message, because upstream's `prepare_batch` is not given the trainer."""
    _current_step.set(self.state.iteration + 1)
    return original(self, *args, **kwargs)


@_PREPARE_BATCH_WRAPPERS.wraps('swift.megatron.trainers.utils:prepare_batch')
def check_batch(original: Original[T], args: Arguments, data: Batch, vp_stage: int | None = None) -> T:
    """Check the batch's boundaries on the host, and then let upstream prepare the batch with them."""
    with _checked_boundaries(args, data) as packed:
        if packed is None or 'num_samples' in data or data.get('seq_lens') is None:
            return original(args, data, vp_stage)

        # Upstream would send `seq_lens` to the device with a blocking copy. So we hide that key from it, and set the
        # two fields that it derives from the key. They go to the device together with the boundaries.
        seq_lens = data.pop('seq_lens')
        packed.seq_lens = packed.cu_seqlens_q.new_tensor(seq_lens).long()
        packed.num_samples = len(seq_lens)
        try:
            return original(args, data, vp_stage)
        finally:
            data['seq_lens'] = seq_lens


@_PREPARE_BATCH_WRAPPERS.wraps(f'{TRAINER}._prepare_batch')
def check_batch_in_trainer(original: Original[T], self: Trainer, data: Batch, *args: object, **kwargs: object) -> T:
    """Check the batch's boundaries in ms-swift before 4.3, where the trainer prepares the batch itself."""
    _current_step.set(self.state.iteration + 1)  # `remember_step` wraps the same method, and may run after the check
    with _checked_boundaries(self.args, data):
        return original(self, data, *args, **kwargs)


@contextmanager
def _checked_boundaries(args: Arguments, data: Batch) -> Iterator[PackedSeqParams | None]:
    """Build and check the batch's boundaries, and let upstream's calls within the block reuse them.

    Yield the boundaries, or None for a batch that is not packed or is not on the host.
    """
    position_ids = data.get('text_position_ids')
    if position_ids is None:
        position_ids = data.get('position_ids')

    # Rollout batches, as in GRPO, are already on the device. Reading them there would add a sync.
    if not args.padding_free or position_ids is None or position_ids.device.type != 'cpu':
        yield None
        return

    packed = _build_and_check(args, data, position_ids)
    reset_token = _checked_params.set(packed)
    try:
        yield packed
    finally:
        _checked_params.reset(reset_token)


def _build_and_check(args: Arguments, data: Batch, position_ids: Tensor) -> PackedSeqParams:
    """Return the sequence boundaries that upstream derives. Raise if they or the position ids are invalid."""
    input_ids = data.get('input_ids')
    tokens = position_ids.shape[-1] if input_ids is None else input_ids.shape[-1]
    problem = find_position_error(position_ids, tokens)
    if problem:
        raise SwiftGuardError(_describe_invalid_batch(problem, data))

    packed = _call_get_packed_seq_params(args, position_ids)
    problem = find_boundary_error(
        cu_seqlens=packed.cu_seqlens_q.tolist(),
        max_seqlen=int(packed.max_seqlen_q),
        tokens=tokens,
        samples=_count_samples(data),
        length_multiple=_required_length_multiple(args),
    )
    if problem:
        raise SwiftGuardError(_describe_invalid_batch(problem, data))
    return packed


def _call_get_packed_seq_params(args: Arguments, position_ids: Tensor) -> PackedSeqParams:
    """Call upstream's `get_packed_seq_params` with the arguments that the installed release takes."""
    chosen = _PACKED_SEQ_PARAMS_WRAPPERS.chosen
    assert chosen, 'the patch is on only where one of the alternatives matches'
    get_packed_seq_params = imported(chosen.target)
    if chosen.wrapper is reuse_checked_boundaries:
        return get_packed_seq_params(args, position_ids)
    return get_packed_seq_params(position_ids)


def _count_samples(data: Batch) -> int:
    """Return how many samples the collator has packed into the batch, or 0 if it does not say."""
    seq_lens = data.get('seq_lens')
    if seq_lens:
        return len(seq_lens)
    return data.get('num_samples', 0)  # the key that ms-swift uses before 4.3


def _required_length_multiple(args: Arguments) -> int:
    """Return the number of equal chunks into which context parallelism cuts each sequence."""
    if args.context_parallel_size > 1 and later_flag(args, 'cp_partition_mode') == 'zigzag':
        return 2 * args.context_parallel_size
    return 1


def _describe_invalid_batch(problem: str, data: Batch) -> str:
    """Return the error message: where the batch is, which rule it breaks, what it holds, and what to do."""
    place = f'on {rank_name()}'
    step = _current_step.get()
    if step:
        place = f'in step {step} {place}'

    sentences = [f'A packed batch {place} is invalid: {problem}.']
    if data.get('seq_lens') is not None:
        sentences.append(f'Its samples have the lengths {data["seq_lens"]}.')
    if data.get('input_ids') is not None:
        first_tokens = data['input_ids'].flatten()[:_TOKENS_TO_SHOW].tolist()
        sentences.append(f'Its first token ids are {first_tokens}.')
    sentences.append(
        'If you use a custom template or collator, check the position ids that it makes. '
        'To train without packed batches, pass --padding_free false --packing false.'
    )
    return ' '.join(sentences)


# Part 2: when upstream asks for the boundaries on the device, give it the checked ones.


@_PACKED_SEQ_PARAMS_WRAPPERS.wraps(_GET_PACKED_SEQ_PARAMS)
def reuse_checked_boundaries(
    original: Original[PackedSeqParams], args: Arguments, position_ids: Tensor
) -> PackedSeqParams:
    """Return the checked boundaries on the device of the position ids. If there are none, call upstream."""
    packed = _checked_params.get()
    if packed is None:
        return original(args, position_ids)
    _move_to_device(packed, position_ids.device)
    return packed


@_PACKED_SEQ_PARAMS_WRAPPERS.wraps(_GET_PACKED_SEQ_PARAMS, 'swift.megatron.trainers.utils:get_packed_seq_params')
def reuse_checked_boundaries_without_args(original: Original[PackedSeqParams], position_ids: Tensor) -> PackedSeqParams:
    """Return the checked boundaries in ms-swift before 4.4, where the function takes only the position ids."""
    packed = _checked_params.get()
    if packed is None:
        return original(position_ids)
    _move_to_device(packed, position_ids.device)
    return packed


def _move_to_device(packed: PackedSeqParams, device: 'torch.device') -> None:
    """Replace the tensors in `packed` with copies on the device, without waiting for the device."""
    host_cu_seqlens = packed.cu_seqlens_q

    # Several fields, such as cu_seqlens_q and cu_seqlens_kv, can be the same tensor. They then share one copy too.
    device_copies: dict[Tensor, Tensor] = {}
    for field, value in list(vars(packed).items()):
        if not hasattr(value, 'to'):
            continue
        if value not in device_copies:
            device_copies[value] = value.to(device, non_blocking=True)
        setattr(packed, field, device_copies[value])

    # `dpo-syncs`, `boundary-syncs` and the portable kernels read this host copy, which saves them their syncs.
    run_state.note_on(packed.cu_seqlens_q).host_copy = host_cu_seqlens.detach()
