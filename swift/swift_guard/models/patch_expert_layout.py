"""expert-layout: read the layout of fused experts from their shapes.

Upstream: `GPTBridge._get_need_transpose` decides from the model's type whether a checkpoint stores fused experts as
[expert, in, out] or as [expert, out, in]. For Qwen3-VL-MoE it assumes the first, which the published checkpoints have.

Problem: transformers 5 saves Qwen3-VL-MoE as [expert, out, in]. The bridge reshapes whatever it reads, so it scrambles
those experts without an error. transformers 5 itself transposes a tensor only if its shape is not the expected one. So
if an expert's matrix is square, transformers misreads what the bridge has saved.

Fix: take the layout from the shapes. `gate_up_proj` and `down_proj` cannot both be square, so the other one decides for
a square one. If one of them is square, save the layout that transformers 5 does not need to transpose.
"""

from typing import Any

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.upstream import BRIDGE, Config, Model, Original, Tensors, mcore_bridge

PATCH = Patch(
    group='results',
    fault='A Qwen3-VL-MoE that transformers 5 has saved is loaded with scrambled experts. If its experts have a square '
    'matrix, transformers 5 also misreads the model that Megatron saves.',
    retire_when='mcore-bridge reads the layout of fused experts from the checkpoint.',
    changes_numbers='Fused experts are loaded in the layout that the checkpoint has. A Qwen3-VL-MoE with square expert '
    'matrices is saved in the layout of transformers 5.',
    versions=MCORE_BRIDGE,
    fault_in={BRIDGE: '_set_mlp_state _get_need_transpose'},
    needs={BRIDGE: 'config model_type _is_saving _get_need_transpose', 'mcore_bridge.utils.safetensors': 'LazyTensor'},
)

LazyTensors = dict[str, Any]  # the bridge's `LazyTensor` objects, by name


@PATCH.wraps(f'{BRIDGE}._set_mlp_state')
def load_either_layout(
    original: Original[Tensors],
    self: Any,
    mg_mlp: Model | None,
    hf_state_dict: LazyTensors,
    hf_prefix: str,
    layer_idx: int,
    to_mcore: bool,
    *args: object,
    **kwargs: object,
) -> Tensors:
    """Before fused experts are loaded, transpose those that are not in the layout that the bridge assumes."""
    if to_mcore and f'{hf_prefix}gate_up_proj' in hf_state_dict and f'{hf_prefix}down_proj' in hf_state_dict:
        hf_state_dict = _in_the_assumed_layout(self, hf_state_dict, hf_prefix)
    return original(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore, *args, **kwargs)


@PATCH.wraps(f'{BRIDGE}._get_need_transpose')
def save_square_experts_untransposed(original: Original[bool], self: Any) -> bool:
    if not original(self):
        return False
    if not self._is_saving or not _transformers_misreads_transposed(self):
        return True
    if is_rank_zero():
        warn_once(
            "This model's experts have a square matrix, so they are saved as [expert, out, in], the only layout that "
            'transformers 5 reads correctly. Unpatched ms-swift and transformers 4 expect [expert, in, out]. Load the '
            'saved model with transformers 5 or with swift-guard.'
        )
    return False


def _out_and_in(config: Config) -> dict[str, tuple[int, int]]:
    """Return the number of outputs and inputs of an expert's two matrices."""
    return {
        'gate_up_proj': (2 * config.moe_ffn_hidden_size, config.hidden_size),
        'down_proj': (config.hidden_size, config.moe_ffn_hidden_size),
    }


def _in_the_assumed_layout(bridge: Any, saved: LazyTensors, prefix: str) -> LazyTensors:
    """Return the saved tensors, with the fused experts under `prefix` in the layout that the bridge assumes."""
    is_transposed = {}
    for projection, (outputs, inputs) in _out_and_in(bridge.config).items():
        shape = tuple(saved[prefix + projection].load().shape[1:])  # The file is memory-mapped, so this copies nothing.
        if shape not in ((outputs, inputs), (inputs, outputs)):  # A quantised format may pack its values.
            return saved
        if outputs != inputs:
            is_transposed[projection] = shape == (inputs, outputs)

    # A square matrix has the layout of the other matrix.
    layout_of_square = next(iter(is_transposed.values()))
    if layout_of_square and is_rank_zero() and _transformers_misreads_transposed(bridge):
        warn_once(
            'The checkpoint stores its experts as [expert, in, out], and one of their matrices is square. Megatron '
            'transposes that matrix, but transformers 5 does not, so it computes another loss. To get a checkpoint '
            'that transformers 5 reads correctly, run `megatron export --to_hf true` with swift-guard.'
        )

    corrected = dict(saved)
    for projection in ('gate_up_proj', 'down_proj'):
        if is_transposed.get(projection, layout_of_square) == bridge._get_need_transpose():
            continue
        for name in (prefix + projection, f'{prefix}{projection}_scale_inv'):
            if name in saved:
                corrected[name] = mcore_bridge.utils.safetensors.LazyTensor(saved[name].load().transpose(1, 2))
    return corrected


def _transformers_misreads_transposed(bridge: Any) -> bool:
    """Return whether the experts have a square matrix, and the installed transformers tells the layouts by shape."""
    if all(outputs != inputs for outputs, inputs in _out_and_in(bridge.config).values()):
        return False
    try:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    except ImportError:  # transformers 4 has only the published layout.
        return False

    for conversion in get_checkpoint_conversion_mapping(bridge.model_type) or []:
        if any(getattr(operation, 'check_dims', False) for operation in getattr(conversion, 'operations', [])):
            return True
    return False
