"""attention-recompute: do not recompute flash attention where that saves no memory.

Upstream: by default, ms-swift passes `--recompute_granularity selective --recompute_modules core_attn`. Megatron's
`Attention._checkpointed_attention_forward` then runs the attention kernel again in the backward pass.

Problem: that setting is meant for kernels that save the attention scores. A flash kernel saves none, so its forward
pass runs twice for next to no memory. The cost grows with the length of the sequences.

Fix: run the kernel once, in the layers that then hold no more memory than with recomputation. The first micro-batch is
still recomputed, and shows which layers these are (see attention_memory.py). If SWIFT_GUARD_KEEP_ACTIVATIONS is a size,
other layers may use that much memory to run the kernel once too. The gradients stay the same, bit for bit.
"""

from collections import defaultdict
from collections.abc import Callable

from swift_guard import settings
from swift_guard.common import run_state
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.speed import attention_memory
from swift_guard.speed.attention_memory import Finding, SpareMemory, Trial
from swift_guard.upstream import Model, Original, PackedSeqParams, Tensor, torch

_MODULE = 'megatron.core.transformer.attention'
_RECOMPUTED_ATTENTION = f'{_MODULE}:Attention._checkpointed_attention_forward'

PATCH = Patch(
    group='speed',
    fault="By default, ms-swift recomputes core attention. With flash attention, that runs the kernel's forward pass "
    'twice and saves next to no memory.',
    retire_when='ms-swift does not recompute core attention by default.',
    contract={'core_attention': 'With flash attention, a hook on this module may be called once, and not twice.'},
    swaps={_MODULE: 'tensor_parallel'},
    calls={_RECOMPUTED_ATTENTION: 'tensor_parallel.checkpoint'},
)

# A layer cannot reach its trainer's `RunState`. Both of these describe the process, whichever model a layer is in.
_findings: dict[tuple[object, ...], Finding] = defaultdict(Finding)
_spare_memory = SpareMemory()


@PATCH.wraps(_RECOMPUTED_ATTENTION)
def recompute_only_to_save_memory(
    original: Original[Tensor], self: Model, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Run core attention without recomputation, if that needs no more memory or the user has allowed the memory."""
    inputs = (query, key, value)
    statistics = attention_memory.statistics_bytes(self)
    has_backward_pass = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if statistics is None or not has_backward_pass or kwargs.get('attention_bias') is not None:
        return original(self, *inputs, *args, **kwargs)

    finding = _findings[attention_memory.kind_of(self, inputs)]
    if finding.recomputation_bytes is None:
        if finding.awaits_trial():
            return original(self, *inputs, *args, **kwargs)
        output = original(self, *map(attention_memory.compact_copy, inputs), *args, **kwargs)
        output.register_hook(Trial(finding, inputs).conclude)
        return output

    extra_per_token = attention_memory.kernel_bytes(query, key, statistics) - finding.recomputation_bytes
    if extra_per_token <= 0:
        return _without_recomputation(original, self, inputs, *args, **kwargs)

    extra_bytes = extra_per_token * _tokens_in_the_kernel(query, kwargs.get('packed_seq_params'))
    reservation = _spare_memory.reserve(extra_bytes, _allowed_bytes())
    if reservation is None:
        return original(self, *inputs, *args, **kwargs)
    output = _without_recomputation(original, self, inputs, *args, **kwargs)
    output.register_hook(reservation.release)
    return output


def _without_recomputation(
    original: Original[Tensor], layer: Model, inputs: tuple[Tensor, ...], *args: object, **kwargs: object
) -> Tensor:
    """Call upstream's method, with a `checkpoint` that only calls the function that it is given."""
    from megatron.core.transformer import attention

    def call_once(function: Callable[..., Tensor], distribute_saved_activations: bool, *arguments: object) -> Tensor:
        return function(*arguments)

    # A kernel that saved a view would hold the entire output of the QKV projection.
    compact_inputs = [tensor.contiguous() for tensor in inputs]
    with swapped(attention, tensor_parallel=Overlay(attention.tensor_parallel, checkpoint=call_once)):
        return original(layer, *compact_inputs, *args, **kwargs)


def _tokens_in_the_kernel(query: Tensor, packed: PackedSeqParams) -> int:
    """Return the tokens that the kernel gets. With shared prefixes, `query` has only the distinct ones.

    The unpatched job holds its recomputation's inputs for all packed tokens too, so the two compare token by token.
    """
    shared_prefixes = run_state.notes_of(getattr(packed, 'cu_seqlens_q', None)).shared_prefixes
    if shared_prefixes is None:
        return attention_memory.token_count(query)
    return shared_prefixes.packed_tokens


def _allowed_bytes() -> int:
    """Return the extra memory that the user allows. `auto` names no size, and applies only to full recomputation."""
    size = settings.KEEP_ACTIVATIONS.get()
    if size in ('', 'auto'):
        return 0
    return settings.size_bytes(size)
