import re
from pathlib import Path
from typing import Any

from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Model, Original, torch

PATCH = Patch(
    group='results',
    fault="PEFT skips an adapter's experts where transformers stores them fused, as for Qwen3.5-MoE. `swift export "
    '--merge_lora` and `swift infer` then use the untrained experts.',
    report='https://github.com/modelscope/ms-swift/issues/9030',
    retire_when="PEFT reads each expert's LoRA for these models.",
    changes_numbers="A merged export has the experts' LoRA.",
)
_EXPERT = re.compile(r'base_model\.model\.(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.lora_A\.weight')


@PATCH.wraps('swift.pipelines.utils:prepare_adapter')
def add_the_experts(original: Original[Model], args: Arguments, model: Model, adapters: Any = None) -> Model:
    """Only a merge may change the base weights: a server can switch between adapters."""
    adapted = original(args, model, adapters)
    for folder in args.adapters if adapters is None else adapters:
        if (file := Path(folder, 'adapter_model.safetensors')).is_file() and hasattr(adapted, 'peft_config'):
            _add(file, dict(model.named_parameters()), adapted.peft_config['default'], args)
    return adapted


def _add(file: Path, weights: dict[str, Any], config: Any, args: Arguments) -> None:
    from safetensors import safe_open

    with safe_open(file, 'pt') as saved:
        if getattr(args, 'merge_lora', False) and any('.mtp.' in name for name in saved.keys()):  # noqa: SIM118
            logger.warning('transformers has no MTP layers, so they are left out. `megatron export` keeps them.')
        for key in filter(None, map(_EXPERT.fullmatch, saved.keys())):
            experts, number, kind = key.groups()
            # Where PEFT has adapted them, they go by another name.
            if (fused := weights.get(f'{experts}.{"down" if kind == "down" else "gate_up"}_proj')) is None:
                continue
            a, b = (saved.get_tensor(key[0].replace('lora_A', part)).float() for part in ('lora_A', 'lora_B'))
            expert = fused.data[int(number)]
            target = expert if kind == 'down' else expert.chunk(2)[kind == 'up']
            if not getattr(args, 'merge_lora', False) or fused.is_meta or target.shape != (len(b), a.shape[1]):
                logger.warning(
                    f"PEFT cannot load the experts' LoRA of {file.parent}, so the experts are the untrained ones. Use "
                    'the merged copy that training saved, or make one with `megatron export --merge_lora true`.'
                )
                return
            scale = config.lora_alpha / (len(a) ** 0.5 if config.use_rslora else len(a))
            target.copy_(torch.add(target.float(), (b @ a).to(target.device), alpha=scale))
