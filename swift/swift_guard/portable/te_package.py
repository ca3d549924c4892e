"""Build the `transformer_engine` package that upstream sees: the real module names, filled with portable kernels.

Upstream imports more names than a supported job calls. Those names exist too, but raise an error when they are called.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from swift_guard.patching.importer import synthetic_spec
from swift_guard.portable.kernels import attention, linear, norm, optimizers, permutation
from swift_guard.portable.support import refuse, unsupported_class

# Megatron decides by the version which features it may use. This is the first release that has attention sinks.
VERSION = '2.8.0'


@contextmanager
def _fp8_context(enabled: bool = True, **options: object) -> Iterator[None]:
    """Replace `fp8_autocast` and `fp8_model_init`. Upstream may enter them, as long as it leaves FP8 disabled."""
    if enabled:
        refuse('FP8')
    yield


@contextmanager
def _activation_recompute_forward(activation_recompute: bool, recompute_phase: bool) -> Iterator[None]:
    """Do nothing. Transformer Engine restores its FP8 scales here, and the portable kernels have none."""
    yield


class _FP8GlobalStateManager:
    """A replacement that always says that FP8 is off."""

    @staticmethod
    def is_fp8_enabled() -> bool:
        return False


def _unsupported(*names: str) -> dict[str, object]:
    """Return module members that can be imported, but that raise an error when they are called."""
    return {name: unsupported_class(f"Transformer Engine's {name}") for name in names}


# Two modules export each of these groups, and both must give the same objects.
_FP8_CONTEXTS = {'fp8_autocast': _fp8_context, 'fp8_model_init': _fp8_context}
_QUANTIZED_TENSOR = _unsupported('QuantizedTensor')

# The members of each module. A key is the part of the module's name that follows `transformer_engine`.
_MODULES: dict[str, dict[str, object]] = {
    '': {'__version__': VERSION},
    '.common': {},
    '.common.recipe': _unsupported('DelayedScaling', 'Format'),
    '.pytorch': {
        'Linear': linear.Linear,
        'LayerNormLinear': linear.LayerNormLinear,
        'GroupedLinear': linear.GroupedLinear,
        'LayerNorm': norm.LayerNorm,
        'RMSNorm': norm.RMSNorm,
        'DotProductAttention': attention.DotProductAttention,
        **_FP8_CONTEXTS,
        **_unsupported('LayerNormMLP'),
    },
    '.pytorch.attention': _unsupported('apply_rotary_pos_emb'),
    '.pytorch.distributed': {
        'activation_recompute_forward': _activation_recompute_forward,
        **_unsupported('CudaRNGStatesTracker'),
    },
    '.pytorch.fp8': {'FP8GlobalStateManager': _FP8GlobalStateManager, **_FP8_CONTEXTS},
    '.pytorch.module': {},
    '.pytorch.module.base': _unsupported('get_dummy_wgrad'),
    '.pytorch.ops': _unsupported('Sequential', 'FusibleOperation'),
    '.pytorch.optimizers': {
        'FusedAdam': optimizers.FusedAdam,
        'FusedSGD': optimizers.FusedSGD,
        'multi_tensor_applier': optimizers.multi_tensor_applier,
        'multi_tensor_l2norm': optimizers.multi_tensor_l2norm,
        'multi_tensor_scale': optimizers.multi_tensor_scale,
    },
    '.pytorch.optimizers.fused_adam': {'FusedAdam': optimizers.FusedAdam},
    '.pytorch.permutation': {
        'moe_permute': permutation.moe_permute,
        'moe_permute_with_probs': permutation.moe_permute_with_probs,
        'moe_unpermute': permutation.moe_unpermute,
        'moe_sort_chunks_by_index': permutation.moe_sort_chunks_by_index,
        'moe_sort_chunks_by_index_with_probs': permutation.moe_sort_chunks_by_index_with_probs,
    },
    '.pytorch.router': _unsupported(
        'fused_compute_score_for_moe_aux_loss', 'fused_moe_aux_loss', 'fused_topk_with_score_function'
    ),
    '.pytorch.quantized_tensor': _QUANTIZED_TENSOR,
    '.pytorch.tensor': _QUANTIZED_TENSOR,
    '.pytorch.tensor.mxfp8_tensor': _unsupported('MXFP8Quantizer'),
    '.pytorch.utils': {'SplitAlongDim': attention.SplitAlongDim},
}


def find_spec(name: str) -> ModuleSpec | None:
    """Return the spec of `transformer_engine` or of one of its submodules, or None if we have no such module."""
    suffix = name.removeprefix('transformer_engine')
    if suffix not in _MODULES:
        return None

    def fill(module: ModuleType) -> None:
        vars(module).update(_MODULES[suffix])
        # Upstream reaches submodules as attributes, such as `te.pytorch.Linear`, without importing them itself.
        for child in _MODULES:
            parent = child.rpartition('.')[0]
            if child and parent == suffix:
                import_module(f'transformer_engine{child}')

    # Every module is a package with an empty search path, so that Python finds nothing of a real installation below it.
    return synthetic_spec(name, fill, is_package=True)
