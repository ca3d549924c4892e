from swift_guard.checkpoints import layout
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import Arguments, Json, Model, Optimizer, Original

PATCH = Patch(
    group='results',
    fault='A resume under another layout or optimizer, or from a checkpoint without optimizer state, fails deep in the '
    "loader or silently ruins the model: layers get each other's state, or, once `--use_precision_aware_optimizer` is "
    'dropped, 16-bit remainders for weights.',
    report='https://github.com/modelscope/ms-swift/issues/7994',
    retire_when='ms-swift compares all layout flags before it loads.',
    stops_job='The saved optimizer state does not match the parallel layout or the optimizer.',
    swaps={'swift.megatron.utils.megatron_lm_utils': 'dist_checkpointing'},
    needs={'megatron.core.dist_checkpointing': 'load_common_state_dict'},
)


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint')
def check_before_loading(
    original: Original[int],
    args: Arguments,
    ddp_models: list[Model],
    optimizer: Optimizer | None = None,
    opt_param_scheduler: object = None,
    load_arg: str = 'mcore_model',
    **kwargs: object,
) -> int:
    from swift.megatron.utils import megatron_lm_utils as upstream

    reader = upstream.dist_checkpointing
    holds_the_state = load_arg == ('mcore_model' if args.tuner_type == 'full' else 'mcore_adapter')
    restores = holds_the_state and optimizer is not None and not args.finetune and not args.no_load_optim

    def read_and_check(folder: str) -> Json:
        common = reader.load_common_state_dict(folder)
        state_format = (common.get('content_metadata') or {}).get('distrib_optim_sharding_type')
        if restores and (why := layout.obstacle(vars(common['args']), vars(args), state_format)):
            raise SwiftGuardError(f'The optimizer state of {getattr(args, load_arg)} cannot be restored: {why}')
        return common

    with swapped(upstream, dist_checkpointing=Overlay(reader, load_common_state_dict=read_and_check)):
        return original(args, ddp_models, optimizer, opt_param_scheduler, load_arg, **kwargs)
