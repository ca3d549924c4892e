"""Apply a LoRA adapter to a model: by hand, which also gives the adapter's gradients, and with PEFT.

PEFT's own gradients cannot serve as the reference. Megatron fuses projections such as q, k and v, so they share one A
matrix, and PEFT would train three copies of it.
"""

import json
import re
from pathlib import Path

from swift_guard.preflight.rehearsal.transformers_check import reference_model
from swift_guard.upstream import PEFT_PREFIX, Config, Model, Tensor, Tensors, torch

_WEIGHT_FILE = 'adapter_model.safetensors'
_DEVIATION = 0.02  # of the random values that `randomise` adds
# A projection of one expert. The groups are the experts' module, the expert's index and the projection.
_EXPERT_WEIGHT = re.compile(r'(.*\.experts)\.(\d+)\.(gate|up|gate_up|down)_proj\.weight')


def randomise(folder: Path, seed: int) -> None:
    """Add noise to the B matrices and the biases of a saved adapter. While B is zero, A gets no gradient."""
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    tensors = {name: tensor.clone() for name, tensor in reference_model.read_tensors(folder).items()}
    for name, tensor in tensors.items():
        if '.lora_B.' in name or name.endswith('.bias'):
            tensor += _DEVIATION * torch.randn_like(tensor)
    save_file(tensors, folder / _WEIGHT_FILE, {'format': 'pt'})


def merged_by_peft(model: Model, folder: Path) -> Tensors:
    """Let PEFT load a saved adapter into the model and merge it. Return the model's tensors."""
    import peft

    return peft.PeftModel.from_pretrained(model, folder).merge_and_unload().state_dict()


class Adapter:
    """A saved adapter. Its tensors have the names of the saved file, without PEFT's prefix."""

    def __init__(self, folder: Path) -> None:
        self.tensors = {}
        for name, tensor in reference_model.read_tensors(folder).items():
            if tensor.numel():  # the bridge saves empty biases for the matrices of a layer that has a bias
                self.tensors[name.removeprefix(PEFT_PREFIX)] = tensor.float()

        config = json.loads((folder / 'adapter_config.json').read_text(encoding='utf-8'))
        if config.get('use_rslora'):
            self._scale = config['lora_alpha'] / config['r'] ** 0.5
        else:
            self._scale = config['lora_alpha'] / config['r']

    def merged_model(self, config: Config, base_tensors: Tensors) -> Model:
        """Return a model that has the checkpoint `base_tensors`, with this adapter merged into it."""
        # An adapter names a module either as the checkpoint does, or as the loaded model does.
        checkpoint = {name: tensor.clone() for name, tensor in base_tensors.items()}
        for_loaded_model = []
        for name in self.tensors:
            if _weight_name(name) in checkpoint:
                self._merge(name, checkpoint)
            else:
                for_loaded_model.append(name)

        model = reference_model.load(config, checkpoint).model
        parameters = model.state_dict()
        for name in for_loaded_model:
            self._merge(name, parameters)
        return model

    def gradients(self, weight_gradients: Tensors) -> Tensors:
        """Return the gradient of each tensor of the adapter, from the gradients of the merged model's weights."""
        gradients = {}
        for name in self.tensors:
            weight_gradient = _find_weight(_weight_name(name), weight_gradients)
            if '.lora_' in name:
                weight_gradient = weight_gradient.flatten(end_dim=-2)
            if '.lora_A.' in name:
                gradients[name] = self._scale * self.tensors[name.replace('.lora_A.', '.lora_B.')].T @ weight_gradient
            elif '.lora_B.' in name:
                gradients[name] = self._scale * weight_gradient @ self.tensors[name.replace('.lora_B.', '.lora_A.')].T
            else:
                gradients[name] = weight_gradient

        for names in self._shared_matrices():
            total = torch.stack([gradients[name] for name in names]).sum(dim=0)
            gradients.update(dict.fromkeys(names, total))
        return gradients

    def _merge(self, name: str, weights: Tensors) -> None:
        """Apply one tensor of the adapter to its weight. A pair of matrices is applied once, for its A."""
        weight = _find_weight(_weight_name(name), weights)
        if '.lora_A.' in name:
            update = self._scale * self.tensors[name.replace('.lora_A.', '.lora_B.')] @ self.tensors[name]
            weight += update.view(weight.shape)
        elif '.lora_B.' not in name:  # a bias, or a weight of --modules_to_save
            weight.copy_(self.tensors[name])

    def _shared_matrices(self) -> list[list[str]]:
        """Group the names of the A matrices that are one matrix in Megatron: equal values in sibling modules."""
        groups: dict[tuple[str, bytes], list[str]] = {}
        for name, tensor in self.tensors.items():
            if '.lora_A.' in name:
                parent_module = name.rsplit('.', 3)[0]
                groups.setdefault((parent_module, tensor.numpy().tobytes()), []).append(name)
        return list(groups.values())


def _weight_name(adapter_name: str) -> str:
    """Return the name of the model's weight that a tensor of an adapter changes."""
    return re.sub(r'\.(lora_A|lora_B|base_layer)\.', '.', adapter_name)


def _find_weight(name: str, weights: Tensors) -> Tensor:
    """Return the weight with this name. For one expert among fused experts, return a view of its part."""
    if name in weights:
        return weights[name]

    match = _EXPERT_WEIGHT.fullmatch(name)
    if match is None or f'{match[1]}.gate_up_proj' not in weights:
        raise LookupError(f'the adapter changes {name}, which the model in transformers does not have.')
    return _part_of_experts(weights, experts_module=match[1], index=int(match[2]), projection=match[3])


def _part_of_experts(weights: Tensors, experts_module: str, index: int, projection: str) -> Tensor:
    """Return a view of one expert's projection, as [out, in]. For `gate_up`, the view is [2, out, in]."""
    gate_up = weights[f'{experts_module}.gate_up_proj'][index]
    down = weights[f'{experts_module}.down_proj'][index]
    # Llama 4 and gpt-oss store [in, out]. No sizes satisfy this condition in both formats.
    if gate_up.shape == (down.shape[1], 2 * down.shape[0]):
        gate_up = gate_up.T
        down = down.T

    # In gpt-oss, the only model whose fused experts have biases, the rows of the two projections alternate.
    if f'{experts_module}.gate_up_proj_bias' in weights:
        both = gate_up.unflatten(0, (-1, 2)).transpose(0, 1)
    else:
        both = gate_up.unflatten(0, (2, -1))
    parts: Tensors = {'gate': both[0], 'up': both[1], 'gate_up': both, 'down': down}
    return parts[projection]
