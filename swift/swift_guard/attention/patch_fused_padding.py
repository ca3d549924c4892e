import copy

from swift_guard import settings
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Original, T

PATCH = Patch(
    group='speed',
    fault='The padding to a multiple of 64 that ms-swift intends for cuDNN attention never applies, '
    'as it compares an enum with a string.',
    retire_when='`get_padding_to` compares like with like.',
    contract={'get_padding_to': 'With cuDNN attention it returns a multiple of 64.'},
    changes_numbers='Batches for cuDNN attention are padded, which changes rounding.',
    tuned_by=(settings.FUSED_PADDING,),
    fault_in={'swift.megatron.utils.utils': 'get_padding_to'},
)


@PATCH.wraps('swift.megatron.utils.utils:get_padding_to')
def pass_backend_by_name(original: Original[T], args: Arguments) -> T:
    if getattr(args.attention_backend, 'name', None) != 'fused':
        return original(args)
    # Pad tokens are routed too, so they would change a healthy MoE job's auxiliary loss and token dropping.
    if args.model_info.is_moe_model and settings.FUSED_PADDING.get() != 'all':
        return original(args)
    named = copy.copy(args)
    named.attention_backend = 'fused'
    return original(named)
