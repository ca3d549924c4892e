"""expert-join: copy each expert once, into the tensor that is saved.

Upstream: Qwen3.5-MoE, Qwen3-VL-MoE, Llama 4 and gpt-oss store all experts of a layer in one tensor. To export it,
`GPTBridge._set_moe_state` fetches the part of each expert rank in turn. `_set_mlp_state` copies that part to the host,
concatenates it with all earlier parts, and clones the result.

Problem: the experts are copied about EP + 2 times, by one rank, while every device waits.

Fix: take each part as it is gathered, and copy it from the device straight to its place in the final tensor. The bridge
gets no part back, as on a rank that writes nothing, so it runs the same collectives and copies nothing. The
final tensor reuses the memory of one that has been written already (see host_buffers.py).
"""

from typing import Any

from swift_guard.patching import MCORE_BRIDGE, Patch, swapped, user_code
from swift_guard.speed.joined_experts import FUSED_NAMES, GATHERING_METHODS, JoinedExperts
from swift_guard.upstream import BRIDGE, Model, Original, Tensor, Tensors, mcore_bridge

PATCH = Patch(
    group='speed',
    fault='A save of Qwen3.5-MoE, Qwen3-VL-MoE, Llama 4 or gpt-oss copies all earlier experts again for each expert '
    'rank, so it gets slower as EP grows.',
    retire_when='mcore-bridge joins the parts of fused experts once in a save.',
    contract={'_set_mlp_state': 'The method returns no fused experts. The patch does nothing if a plugin wraps it.'},
    versions=MCORE_BRIDGE,
    # The patch must lay out the experts exactly as these functions do.
    fault_in={BRIDGE: '_set_moe_state _set_mlp_state'},
    swaps={BRIDGE: '_get_weight'},
    needs={BRIDGE: 'config llm_model_type _peft_format _target_device _get_hf_experts_attr _get_need_transpose'},
)


@PATCH.wraps(f'{BRIDGE}._set_moe_state')
def join_experts_once(
    original: Original[Tensors],
    self: Any,
    mg_mlp: Model | None,
    hf_state_dict: Tensors,
    hf_prefix: str,
    layer_idx: int,
    to_mcore: bool,
    *args: object,
    **kwargs: object,
) -> Tensors:
    """Load or export one MoE layer. The remaining argument is `is_mtp`, in the releases that have it."""
    from swift_guard.speed import transfers

    if to_mcore or not _exports_fused_experts(self, *args, *kwargs.values()):
        return original(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore, *args, **kwargs)

    joined = JoinedExperts(
        experts=self.config.num_moe_experts,
        device=self._target_device,
        transposed=self._get_need_transpose(),
        interleaved=self.llm_model_type == 'gpt_oss',
    )
    get_weight: Original[tuple[Tensor | None, Tensor | None]] = self._get_weight

    def take_experts(mg_weight: object, mg_key: str, offset: float = 0, is_expert: bool = False) -> object:
        if not is_expert or mg_key not in FUSED_NAMES:
            return get_weight(mg_weight, mg_key, offset, is_expert)
        with transfers.KeepOnDevice():
            part, scales = get_weight(mg_weight, mg_key, offset, is_expert)
        if part is not None:
            joined.add(mg_key, part, scales)
        return None, None

    with swapped(self, _get_weight=take_experts):
        exported = original(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore, *args, **kwargs)
    for name, tensor in joined.tensors.items():
        exported[f'{hf_prefix}experts.{name}'] = tensor
    return exported


def _exports_fused_experts(bridge: Any, *is_mtp: object) -> bool:
    """Return whether upstream's own code would join this layer's experts. An adapter keeps each expert separate."""
    # Upstream passes `is_mtp` by position, so a plugin may have another name for it.
    if bridge._peft_format or not all(bridge._get_hf_experts_attr(*is_mtp)):
        return False
    if type(bridge)._set_mlp_state is not mcore_bridge.bridge.gpt_bridge.GPTBridge._set_mlp_state:
        return False
    return not user_code.in_methods(bridge, ('_set_mlp_state', *GATHERING_METHODS))
