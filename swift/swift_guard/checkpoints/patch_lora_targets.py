from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch
from swift_guard.upstream import Model, Original

PATCH = Patch(
    group='convenience',
    fault="On MindSpeed, `--target_modules all-linear` leaves out attention's output projection and the dense MLP's "
    'second matrix, and an adapter that has them is loaded without them. This fix warns.',
    retire_when="ms-swift knows MindSpeed's parallel linear layers.",
    needs={'megatron.core.extensions.transformer_engine': 'TEColumnParallelLinear TELinear TERowParallelLinear'},
)


@PATCH.wraps('swift.megatron.utils.utils:find_all_linears')
def say_what_is_left_out(original: Original[list[str]], model: Model, *args: object, **kwargs: object) -> list[str]:
    if is_rank_zero():
        _warn_of_missed_layers(model)
    return original(model, *args, **kwargs)


@PATCH.observer
def _warn_of_missed_layers(model: Model) -> None:
    """Upstream looks for subclasses of TELinear, which MindSpeed's are not."""
    from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TELinear, TERowParallelLinear

    missed = {
        '.'.join(name.split('.')[-2:])
        for name, module in model.named_modules()
        if isinstance(module, (TEColumnParallelLinear, TERowParallelLinear)) and not isinstance(module, TELinear)
    }
    if missed:
        warn_once(
            f'On this stack, all-linear gives no LoRA to {", ".join(sorted(missed))}. An adapter that was trained '
            'elsewhere loses those parts when it is loaded here: merge it into its model first.'
        )
