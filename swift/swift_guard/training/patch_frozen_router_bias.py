"""frozen-router-bias: do not update the bias of a MoE router whose weight is frozen.

Upstream: models such as DeepSeek-V3 add a bias to each expert's score when they choose the experts. The bias is a
buffer, not a parameter. After each step, `_update_router_expert_bias` moves it towards an even load.

Problem: flags such as `--freeze_parameters` and `--freeze_llm` act only on parameters. So a frozen router's bias moves
by 0.001 per step, and a frozen language model is saved with other routing than it was loaded with. mcore-bridge stops
this only under LoRA.

Fix: before the update, set the token counts of each frozen router to zero. That is an even load, so its bias stays.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, WrongResult
from swift_guard.training import model_traits, trained_parts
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


@PATCH.detects(
    WrongResult(
        topic=Topic.ROUTERS,
        when='A model whose routers have a bias, such as DeepSeek-V3 or GLM-4.5, in full training with frozen routers, '
        'or with LoRA before mcore-bridge 1.6.5',
        consequence="The frozen routers' biases move in every step, by 0.001 by default.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the biases of this job's frozen routers",
    )
)
def frozen_bias_moves(job: JobFacts) -> str | None:
    if job.is_export or not model_traits.has_router_bias(job):
        return None
    rate = model_traits.bias_update_rate(job)
    if not rate:
        return None
    frozen = [router for router in trained_parts.routers(job) if not trained_parts.has_trained_weight(job, router)]
    if not frozen or model_traits.lora_freezes_router_bias(job):
        return None
    return f'The flags freeze routers such as {frozen[0].name}, whose bias moves by {rate:g} per step.'
