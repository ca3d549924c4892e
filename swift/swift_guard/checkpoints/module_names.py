"""Find the tensors of an adapter that are named as in the model's checkpoint, where PEFT expects a module's name."""

import re
from collections.abc import Iterable
from pathlib import Path

from swift_guard.upstream import PEFT_PREFIX, Model

_TENSOR_OF_A_MODULE = re.compile(r'(\.lora_A|\.lora_B|\.base_layer)?\.[^.]+$')


def saved_names(file: Path) -> list[str]:
    """Return the names of the tensors in a safetensors file."""
    from safetensors import safe_open

    with safe_open(file, 'pt') as saved:
        return list(saved.keys())


def find_renames(model: Model, names: Iterable[str]) -> dict[str, str]:
    """Return the new name of each of an adapter's tensors whose module `model` has only under another name."""
    modules = {name for name, _ in model.named_modules()}
    unknown = []
    for name in names:
        if name.startswith(PEFT_PREFIX) and _module_of(name.removeprefix(PEFT_PREFIX)) not in modules:
            unknown.append(name.removeprefix(PEFT_PREFIX))
    if not unknown:
        return {}

    renames = {}
    for name, converted in zip(unknown, _converted_by_transformers(model, unknown), strict=True):
        # The checkpoint of a model without its output layer, such as Qwen3-Embedding, lacks the prefix `model`.
        for candidate in (converted, f'{model.base_model_prefix}.{converted}'):
            if _module_of(candidate) in modules:
                renames[PEFT_PREFIX + name] = PEFT_PREFIX + candidate
                break
    return renames


def write_renamed(source: Path, target: Path, renames: dict[str, str]) -> None:
    """Copy a safetensors file, with new names for some tensors."""
    from safetensors.torch import load_file, save_file

    tensors = {renames.get(name, name): tensor for name, tensor in load_file(source).items()}
    save_file(tensors, target, {'format': 'pt'})


def _module_of(name: str) -> str:
    return _TENSOR_OF_A_MODULE.sub('', name)


def _converted_by_transformers(model: Model, names: list[str]) -> list[str]:
    """Rename a checkpoint's tensors in the way that transformers does when it loads them into `model`."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ImportError:  # transformers 4 keeps the patterns in the model's class.
        for pattern, replacement in getattr(model, '_checkpoint_conversion_mapping', {}).items():
            names = [re.sub(pattern, replacement, name) for name in names]
        return names

    for conversion in get_model_conversion_mapping(model):
        if isinstance(conversion, WeightRenaming):
            names = [conversion.rename_source_key(name)[0] for name in names]
    return names
