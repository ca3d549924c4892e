from collections.abc import Callable
from typing import Any

from swift_guard.checkpoint import layout
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch
from swift_guard.patching.temporary import Overlay, swapped

PATCH = Patch(
    'resume-layout',
    fault='A resume under another layout or optimizer, or from a checkpoint without optimizer state, fails deep in the '
    "loader or silently ruins the model: layers get each other's state, or, once `--use_precision_aware_optimizer` is "
    'dropped, 16-bit remainders for weights.',
    report='https://github.com/modelscope/ms-swift/issues/7994',
    retire_when='ms-swift compares all layout flags before it loads.',
)


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint')
def check_before_loading(
    original: Callable[..., int],
    args: Any,
    ddp_models: Any,
    optimizer: Any = None,
    opt_param_scheduler: Any = None,
    load_arg: str = 'mcore_model',
    **kwargs: Any,
) -> int:
    from swift.megatron.utils import megatron_lm_utils as upstream

    reader = upstream.dist_checkpointing
    holds_the_state = load_arg == ('mcore_model' if args.tuner_type == 'full' else 'mcore_adapter')
    wants_the_state = optimizer is not None and not args.finetune and not args.no_load_optim

    def read_and_check(folder: str) -> Any:
        common = reader.load_common_state_dict(folder)
        state_format = (common.get('content_metadata') or {}).get('distrib_optim_sharding_type')
        if (
            holds_the_state
            and wants_the_state
            and (why := layout.obstacle(vars(common['args']), vars(args), state_format))
        ):
            raise SwiftGuardError(f'The optimizer state of {getattr(args, load_arg)} cannot be restored: {why}')
        return common

    with swapped(upstream, dist_checkpointing=Overlay(reader, load_common_state_dict=read_and_check)):
        return original(args, ddp_models, optimizer, opt_param_scheduler, load_arg, **kwargs)
