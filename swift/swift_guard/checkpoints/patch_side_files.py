"""side-files: save the base model's generation settings with a model, and the base model's path with an adapter.

Upstream: the bridge writes the weights itself, and then calls ms-swift's `save_checkpoint` without a model, for the
tokenizer. PEFT takes an adapter's `base_model_name_or_path` from an attribute that a Megatron model does not have.

Problem: only a model's `save_pretrained` would write generation_config.json. Without that file, transformers and vLLM
lose the base model's stop tokens and sampling settings. `AutoPeftModel` cannot load an adapter that names no base.

Fix: copy generation_config.json from the base model, and write the base model's folder into the adapter's config.
"""

import shutil
from pathlib import Path
from typing import Any

from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Model, Original, T

PATCH = Patch(
    group='results',
    fault="A saved model lacks the base model's `generation_config.json`, so it is served with other stop tokens and "
    "sampling settings. A saved adapter's `base_model_name_or_path` is null.",
    retire_when='ms-swift saves the generation config, and names the base model in an adapter.',
)

_GENERATION_CONFIG = 'generation_config.json'


@PATCH.wraps('swift.model.utils:save_checkpoint')
def copy_generation_config(
    original: Original[T], model: object, processor: object, output_dir: str, *args: object, **kwargs: Any
) -> T:
    result = original(model, processor, output_dir, *args, **kwargs)
    target = Path(output_dir, _GENERATION_CONFIG)
    if model is not None or target.exists():
        return result

    for model_dir in kwargs.get('model_dirs') or []:
        source = Path(model_dir, _GENERATION_CONFIG)
        try:
            if source.is_file():
                shutil.copyfile(source, target)
                break
        except OSError as error:
            logger.warning(f'Cannot copy {source} to {output_dir}: {error}. Copy it before you serve the model.')
    return result


@PATCH.wraps('swift.megatron.utils.utils:prepare_adapter')
def name_base_model(original: Original[Model], args: Arguments, model: Model) -> Model:
    adapted = original(args, model)
    for lora_config in getattr(adapted, 'peft_config', {}).values():
        if not lora_config.base_model_name_or_path:
            lora_config.base_model_name_or_path = _base_folder(args)
    return adapted


def _base_folder(args: Arguments) -> str | None:
    """Return the folder from which transformers can load the adapter's base, or None if there may be none."""
    if not args.mcore_model:
        return args.model_dir
    # The weights come from --mcore_model, and may have been trained since they were converted from --model.
    folder = Path(args.mcore_model).absolute()
    if (folder / 'config.json').is_file() and any(folder.glob('model*.safetensors')):
        return str(folder)
    return None
