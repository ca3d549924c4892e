"""lora-targets: warn about the layers that `--target_modules all-linear` misses on MindSpeed.

Upstream: `find_all_linears` finds the row- and column-parallel layers by looking for subclasses of `TELinear`.

Problem: MindSpeed replaces these layers with classes that are not such subclasses. So attention's output projection and
the dense MLP's second matrix get no LoRA, and an adapter that has them is loaded without them.

Fix: log a warning that names those layers. The patch does not change what is trained.
"""

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch
from swift_guard.upstream import Model, Original

PATCH = Patch(
    group='convenience',
    fault="On MindSpeed, `--target_modules all-linear` leaves out attention's output projection and the dense MLP's "
    'second matrix, and an adapter that has them is loaded without them. This patch warns.',
    retire_when="ms-swift recognises MindSpeed's parallel linear layers.",
    needs={'megatron.core.extensions.transformer_engine': 'TEColumnParallelLinear TELinear TERowParallelLinear'},
)


@PATCH.wraps('swift.megatron.utils.utils:find_all_linears')
def find_all_linears_and_warn(
    original: Original[list[str]], model: Model, *args: object, **kwargs: object
) -> list[str]:
    if is_rank_zero():
        _warn_of_missed_layers(model)
    return original(model, *args, **kwargs)


@PATCH.observer
def _warn_of_missed_layers(model: Model) -> None:
    """Warn if the model has parallel linear layers that are not subclasses of TELinear."""
    from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TELinear, TERowParallelLinear

    missed = set()
    for name, module in model.named_modules():
        if isinstance(module, (TEColumnParallelLinear, TERowParallelLinear)) and not isinstance(module, TELinear):
            # Keep the last two parts of the name, such as `mlp.linear_fc2`, which are the same in every layer.
            missed.add('.'.join(name.split('.')[-2:]))
    if missed:
        warn_once(
            f'With the installed libraries, --target_modules all-linear gives no LoRA to {", ".join(sorted(missed))}. '
            'These layers are not trained. If this job loads an adapter that has LoRA weights for them, those weights '
            'are ignored. To keep them, first merge that adapter into its base model, and train from the merged model.'
        )
