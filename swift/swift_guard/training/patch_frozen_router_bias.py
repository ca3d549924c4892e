"""frozen-router-bias: do not update the bias of a MoE router whose weight is frozen.

Upstream: models such as DeepSeek-V3 add a bias to each expert's score when they choose the experts. The bias is a
buffer, not a parameter. After each step, `_update_router_expert_bias` moves it towards an even load.

Problem: flags such as `--freeze_parameters` and `--freeze_llm` act only on parameters. So a frozen router's bias moves
by 0.001 per step, and a frozen language model is saved with other routing than it was loaded with. mcore-bridge stops
this only under LoRA.

Fix: before the update, set the token counts of each frozen router to zero. That is an even load, so its bias stays.
"""

from swift_guard.patching import Patch
from swift_guard.upstream import Model, Original, mcore

_MODULE = 'megatron.core.distributed.finalize_model_grads'

PATCH = Patch(
    group='results',
    fault='In full training, the bias of a frozen MoE router still moves in every step. So the frozen layers of models '
    'such as DeepSeek-V3 and GLM-4.5 change how they route.',
    retire_when="ms-swift freezes a router's bias together with its weight.",
    changes_numbers='The bias of a MoE router whose weight is frozen.',
    fault_in={_MODULE: '_update_router_expert_bias'},
    needs={'megatron.core.transformer.moe.router': 'TopKRouter'},
)


@PATCH.wraps(f'{_MODULE}:_update_router_expert_bias')
def skip_frozen_routers(original: Original[None], model: list[Model], *args: object, **kwargs: object) -> None:
    for chunk in model:
        for module in chunk.modules():
            if _is_frozen_router_with_bias(module):
                module.local_tokens_per_expert.zero_()
    original(model, *args, **kwargs)


def _is_frozen_router_with_bias(module: Model) -> bool:
    if not isinstance(module, mcore.transformer.moe.router.TopKRouter):
        return False
    return module.local_tokens_per_expert is not None and not module.weight.requires_grad
