"""Put the portable kernels where upstream looks for Transformer Engine, fla and Triton."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

from swift_guard.patching import LenientHooks
from swift_guard.patching.importer import synthetic_spec
from swift_guard.portable import support
from swift_guard.upstream import Arguments, Model, Original

HOOKS = LenientHooks('portable-kernels', before_ms_swift=True)
# In megatron-core 0.21, this module imports Transformer Engine's native code unguarded, and uses it only for FP8.
_IMPORTS_NATIVE_CODE = 'megatron.core.transformer.multi_latent_attention'
_NATIVE_MODULE = 'transformer_engine_torch'
_stand_in_for_native_code = ModuleType(_NATIVE_MODULE)


@HOOKS.provides('transformer_engine', 'transformer_engine.*')
def transformer_engine(name: str) -> ModuleSpec | None:
    from swift_guard.portable import te_package

    return te_package.spec(name)


@HOOKS.after_import(
    'megatron.core.ssm.gated_delta_net',
    'megatron.core.ssm.gated_delta_net.common',
    'mcore_bridge.model.modules.gated_delta_net',
)
def bind_linear_attention(module: ModuleType) -> None:
    # No package named fla is served: transformers would use it too, and silently compute a wrong loss.
    from swift_guard.portable.kernels import gated_delta

    kernels = ('l2norm', 'causal_conv1d', 'chunk_gated_delta_rule')
    vars(module).update({name: getattr(gated_delta, name) for name in kernels}, HAVE_FLA=True)


@HOOKS.after_import('megatron.core.ssm.mamba_context_parallel')
def bind_the_packed_order(module: ModuleType) -> None:
    """With which upstream finds each row's last token under context parallelism."""
    from swift_guard.portable.kernels.context_parallel import packed_positions

    vars(module).update(tex=SimpleNamespace(thd_get_partitioned_indices=packed_positions))


@HOOKS.provides(
    'mcore_bridge.model.modules.kernels.qsa_block_sparse_attn',
    'megatron.core.inference.contexts.attention_context.triton.tensor_ops',
    'megatron.core.transformer.moe.ops.paged_stash',
)
def triton_kernels(name: str) -> ModuleSpec | None:
    """These import Triton unguarded, which CPU builds of torch lack. No supported layer calls them."""
    return None if find_spec('triton') else _refusing_module(name, 'The Triton kernel')


@HOOKS.provides('megatron.core.distributed.fsdp.src.megatron_fsdp.experimental.quantized_dbuffer')
def fp8_buffers(name: str) -> ModuleSpec:
    """megatron-core 0.21 imports Transformer Engine's native code here, for FP8 weights under FSDP."""
    return _refusing_module(name, "FSDP's")


@HOOKS.before_import(_IMPORTS_NATIVE_CODE)
def lend_the_native_module() -> None:
    """Serve it for this import only. Elsewhere, Megatron takes its presence for a sign of the native kernels."""
    if _NATIVE_MODULE not in sys.modules:
        sys.modules[_NATIVE_MODULE] = _stand_in_for_native_code


@HOOKS.after_import(_IMPORTS_NATIVE_CODE)
def take_back_the_native_module(module: ModuleType) -> None:
    if sys.modules.get(_NATIVE_MODULE) is _stand_in_for_native_code:
        del sys.modules[_NATIVE_MODULE]


def _refusing_module(name: str, kind: str) -> ModuleSpec:
    """Make a module from which any name can be imported, but not called."""

    def refusing(attribute: str) -> object:
        if attribute.startswith('__'):
            raise AttributeError(attribute)
        return support.unsupported(f'{kind} {attribute}')

    return synthetic_spec(name, lambda module: setattr(module, '__getattr__', refusing))


@HOOKS.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def check_flags(original: Original[None], self: Arguments) -> None:
    support.refuse_unsupported_flags(self)
    # Only apex and Transformer Engine can add a weight gradient straight into Megatron's buffer.
    self.gradient_accumulation_fusion = False
    original(self)


@HOOKS.wraps('mcore_bridge.model.mm_gpts.utils:HuggingFaceVit.prepare_attn_impl?')
def default_to_sdpa(original: Original[None], self: Model) -> None:
    self.config.vit_attn_impl = self.config.vit_attn_impl or 'sdpa'
    original(self)
