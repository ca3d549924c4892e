"""adapter-empty-bias: load an adapter that has LoRA on a layer with a bias.

Upstream: in an adapter, `GPTBridge._set_state_dict` takes each tensor of a layer with LoRA for a weight. For the
layer's bias, it therefore saves and loads `lora_A.bias` and `lora_B.bias`. The LoRA matrices have no biases, and
Transformer Engine has an empty tensor in the place of each.

Problem: under tensor parallelism, splitting an empty tensor crashes with "IndexError: Dimension out of range". An
adapter that PEFT has saved lacks these tensors, and crashes with a KeyError in any layout. Both happen with gpt-oss.

Fix: do not load the empty tensors. They are still saved, because unpatched ms-swift needs them. PEFT ignores them.
"""

from typing import Any

from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.upstream import BRIDGE, Json, Model, Original

PATCH = Patch(
    group='crashes',
    fault='`--adapters` crashes with "IndexError: Dimension out of range" under tensor parallelism, if the output '
    'projection of attention has a bias, as in gpt-oss. With an adapter from PEFT, it crashes with "KeyError: '
    "'o_proj.lora_A.bias'\".",
    retire_when="mcore-bridge looks for LoRA's matrices only for a weight.",
    versions=MCORE_BRIDGE,
    needs={BRIDGE: '_peft_format _adapter_name', 'mcore_bridge.tuners.lora': 'LoraParallelLinear'},
)


@PATCH.wraps(f'{BRIDGE}._set_state_dict')
def skip_empty_biases(
    original: Original[None],
    self: Any,
    mg_module: Model,
    mg_key: str,
    hf_state_dict: Json,
    hf_key: str,
    to_mcore: bool,
    *args: object,
    **kwargs: object,
) -> None:
    is_loading_bias = to_mcore and self._peft_format and mg_key.endswith('.bias')
    if is_loading_bias and _has_lora_without_biases(mg_module, mg_key.removesuffix('.bias'), self._adapter_name):
        return  # Loading has no collective, so no other rank waits for this call.
    original(self, mg_module, mg_key, hf_state_dict, hf_key, to_mcore, *args, **kwargs)


def _has_lora_without_biases(parent: Model, layer_name: str, adapter_name: str) -> bool:
    from mcore_bridge.tuners.lora import LoraParallelLinear

    layer = parent
    for name in layer_name.split('.'):
        layer = getattr(layer, name, None)
    if not isinstance(layer, LoraParallelLinear):
        return False
    # A plugin can give the matrices real biases, with PEFT's option `lora_bias`.
    bias = getattr(layer.lora_B[adapter_name], 'bias', None)
    return bias is None or bias.numel() == 0
