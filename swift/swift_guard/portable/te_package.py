"""The `transformer_engine` package that upstream sees: its module tree, filled with the portable kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from swift_guard.patching.importer import synthetic_spec
from swift_guard.portable.kernels import attention, linear, norm, optimizers, permutation
from swift_guard.portable.support import refuse, unsupported

# Megatron picks features by this number. It is the first release with attention sinks.
VERSION = '2.8.0'


@contextmanager
def _fp8_context(enabled: bool = True, **options: object) -> Iterator[None]:
    if enabled:
        refuse('FP8')
    yield


@contextmanager
def _activation_recompute_forward(activation_recompute: bool, recompute_phase: bool) -> Iterator[None]:
    """Transformer Engine replays FP8 scales here; without FP8 there is nothing to replay."""
    yield


class _FP8GlobalStateManager:
    @staticmethod
    def is_fp8_enabled() -> bool:
        return False


def _refusing(*names: str) -> dict[str, object]:
    return {name: unsupported(f"Transformer Engine's {name}") for name in names}


def _from(module: ModuleType, *names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names}


_FP8 = {'fp8_autocast': _fp8_context, 'fp8_model_init': _fp8_context}
_QUANTIZED = _refusing('QuantizedTensor')
_MODULES: dict[str, dict[str, object]] = {
    '': {'__version__': VERSION},
    '.common': {},
    '.common.recipe': _refusing('DelayedScaling', 'Format'),
    '.pytorch': {
        **_from(linear, 'Linear', 'LayerNormLinear', 'GroupedLinear'),
        **_from(norm, 'LayerNorm', 'RMSNorm'),
        **_from(attention, 'DotProductAttention'),
        **_FP8,
        **_refusing('LayerNormMLP'),
    },
    '.pytorch.attention': _refusing('apply_rotary_pos_emb'),
    '.pytorch.distributed': {
        'activation_recompute_forward': _activation_recompute_forward,
        **_refusing('CudaRNGStatesTracker'),
    },
    '.pytorch.fp8': {'FP8GlobalStateManager': _FP8GlobalStateManager, **_FP8},
    '.pytorch.module': {},
    '.pytorch.module.base': _refusing('get_dummy_wgrad'),
    '.pytorch.ops': _refusing('Sequential', 'FusibleOperation'),
    '.pytorch.optimizers': _from(
        optimizers, 'FusedAdam', 'FusedSGD', 'multi_tensor_applier', 'multi_tensor_l2norm', 'multi_tensor_scale'
    ),
    '.pytorch.optimizers.fused_adam': _from(optimizers, 'FusedAdam'),
    '.pytorch.permutation': _from(permutation, *(name for name in vars(permutation) if name.startswith('moe_'))),
    '.pytorch.router': _refusing(
        'fused_compute_score_for_moe_aux_loss', 'fused_moe_aux_loss', 'fused_topk_with_score_function'
    ),
    '.pytorch.quantized_tensor': _QUANTIZED,
    '.pytorch.tensor': _QUANTIZED,
    '.pytorch.tensor.mxfp8_tensor': _refusing('MXFP8Quantizer'),
    '.pytorch.utils': _from(attention, 'SplitAlongDim'),
}


def spec(name: str) -> ModuleSpec | None:
    key = name.removeprefix('transformer_engine')
    if key not in _MODULES:
        return None

    def fill(module: ModuleType) -> None:
        vars(module).update(_MODULES[key])
        for child in _MODULES:
            if child and child.rpartition('.')[0] == key:
                import_module(f'transformer_engine{child}')

    # A package with an empty path, so that nothing of a real installation is found beneath it.
    return synthetic_spec(name, fill, is_package=True)
