"""expert-adapter: merge the experts' LoRA weights that PEFT cannot load.

Upstream: `swift export` and `swift infer` load an adapter through PEFT, in `prepare_adapter`. An adapter from Megatron
has a separate pair of LoRA matrices for each expert.

Problem: for models such as Qwen3.5-MoE, transformers stores all experts of a layer in one fused tensor. PEFT finds no
module for the saved matrices and skips them, so the exported or served model has the untrained experts.

Fix: with `--merge_lora true`, add each expert's update, scale * B @ A, to its part of the fused tensor. Otherwise only
warn. A server can switch between adapters, so only a merge may change the base weights.
"""

import re
from pathlib import Path
from typing import Any

from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Model, Original, Tensor, torch

PATCH = Patch(
    group='results',
    fault="PEFT skips an adapter's experts where transformers stores them fused, as for Qwen3.5-MoE. `swift export "
    '--merge_lora` and `swift infer` then use the untrained experts.',
    report='https://github.com/modelscope/ms-swift/issues/9030',
    retire_when="PEFT reads each expert's LoRA for these models.",
    changes_numbers="A merged export includes the experts' LoRA.",
)

# The name of an expert's A matrix. The groups are the experts' module, the expert's index and the projection.
_EXPERT_LORA_A = re.compile(r'base_model\.model\.(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.lora_A\.weight')


@PATCH.wraps('swift.pipelines.utils:prepare_adapter')
def add_expert_lora(original: Original[Model], args: Arguments, model: Model, adapters: Any = None) -> Model:
    """Let PEFT load the adapters. Then merge the experts' LoRA that it has skipped, or warn that it is missing."""
    adapted = original(args, model, adapters)
    if adapters is None:
        adapters = args.adapters
    for folder in adapters:
        file = Path(folder, 'adapter_model.safetensors')
        if file.is_file() and hasattr(adapted, 'peft_config'):
            _merge_fused_experts(file, dict(model.named_parameters()), adapted.peft_config['default'], args)
    return adapted


def _merge_fused_experts(file: Path, weights: dict[str, Any], lora_config: Any, args: Arguments) -> None:
    """Add the experts' LoRA in `file` to the model's fused `weights`, or warn if that is not possible."""
    from safetensors import safe_open

    is_merging = getattr(args, 'merge_lora', False)
    with safe_open(file, 'pt') as saved:
        names = saved.keys()
        if is_merging and any('.mtp.' in name for name in names):
            logger.warning(
                'The merged model lacks the trained MTP layers, because transformers has no MTP layers. To keep them, '
                'use `megatron export`.'
            )

        for name in names:
            match = _EXPERT_LORA_A.fullmatch(name)
            if match is None:
                continue
            experts_module, expert_index, projection = match.groups()
            fused_name = 'down_proj' if projection == 'down' else 'gate_up_proj'
            fused = weights.get(f'{experts_module}.{fused_name}')
            if fused is None:  # Where PEFT has adapted the experts itself, their weights have other names.
                continue

            lora_a = saved.get_tensor(name).float()
            lora_b = saved.get_tensor(name.replace('lora_A', 'lora_B')).float()
            target = _projection_of(fused.data[int(expert_index)], projection)
            # A weight on the meta device has no values that could be changed.
            if not is_merging or fused.is_meta or target.shape != (len(lora_b), lora_a.shape[1]):
                logger.warning(
                    f"PEFT cannot load the experts' LoRA of {file.parent}, so the model has the untrained experts. Use "
                    'the merged copy that training saved, or make one with `megatron export --merge_lora true`.'
                )
                return

            update = (lora_b @ lora_a).to(target.device)
            target.copy_(torch.add(target.float(), update, alpha=_lora_scale(lora_config, lora_rank=len(lora_a))))


def _projection_of(expert_weight: Tensor, projection: str) -> Tensor:
    """Return a view of one projection. In `gate_up_proj`, the gate's rows come before the up projection's rows."""
    if projection == 'gate':
        return expert_weight.chunk(2)[0]
    if projection == 'up':
        return expert_weight.chunk(2)[1]
    return expert_weight


def _lora_scale(lora_config: Any, lora_rank: int) -> float:
    if lora_config.use_rslora:
        return lora_config.lora_alpha / lora_rank**0.5
    return lora_config.lora_alpha / lora_rank
