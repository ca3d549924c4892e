"""fused-padding: pad batches to a multiple of 64 tokens for cuDNN attention, as ms-swift intends.

Upstream: `get_padding_to` asks for this padding if `args.attention_backend == 'fused'`.

Problem: by then, `_init_attention_backend` has replaced the string with a member of Megatron's `AttnBackend` enum. The
comparison is always false, so cuDNN gets batches of arbitrary lengths. The user sees no error.

Fix: call `get_padding_to` with a copy of the arguments in which the backend is a string again. A MoE model is padded
only with SWIFT_GUARD_FUSED_PADDING=all, because padding changes its results.
"""

import copy

from swift_guard import settings
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Original, T

PATCH = Patch(
    group='speed',
    fault='ms-swift intends to pad batches to a multiple of 64 tokens for cuDNN attention. It never does, because it '
    'compares an enum with a string.',
    retire_when='`get_padding_to` compares the backend with the enum member.',
    contract={'get_padding_to': 'With cuDNN attention, the function returns a multiple of 64.'},
    changes_numbers='Batches for cuDNN attention are padded, which changes rounding.',
    tuned_by=(settings.FUSED_PADDING,),
    fault_in={'swift.megatron.utils.utils': 'get_padding_to'},
)


@PATCH.wraps('swift.megatron.utils.utils:get_padding_to')
def pass_backend_as_string(original: Original[T], args: Arguments) -> T:
    """Return upstream's padding, computed from arguments in which its test for cuDNN attention can succeed."""
    if getattr(args.attention_backend, 'name', None) != 'fused':
        return original(args)

    # Pad tokens are routed to experts too, so they would change a healthy MoE job's auxiliary loss and token dropping.
    if args.model_info.is_moe_model and settings.FUSED_PADDING.get() != 'all':
        return original(args)

    args_with_string = copy.copy(args)
    args_with_string.attention_backend = 'fused'
    return original(args_with_string)
