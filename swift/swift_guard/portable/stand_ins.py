"""Put the portable kernels where upstream looks for Transformer Engine, fla and Triton.

The replacement modules exist only in this process's import system. Nothing is installed, so they cannot hide a real
Transformer Engine from other jobs.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

from swift_guard.patching import LenientHooks
from swift_guard.patching.importer import synthetic_spec
from swift_guard.portable import support
from swift_guard.upstream import Arguments, Model, Original

HOOKS = LenientHooks('portable-kernels', before_ms_swift=True)

# Transformer Engine's compiled extension.
_NATIVE_MODULE = 'transformer_engine_torch'
_empty_native_module = ModuleType(_NATIVE_MODULE)
# In megatron-core 0.21, this module imports the extension without catching ImportError, but uses it only for FP8.
_IMPORTER_OF_NATIVE_MODULE = 'megatron.core.transformer.multi_latent_attention'


@HOOKS.provides('transformer_engine', 'transformer_engine.*')
def transformer_engine(name: str) -> ModuleSpec | None:
    """Return the spec of a module in the replacement package, or None if the package has no such module."""
    from swift_guard.portable import te_package

    return te_package.find_spec(name)


@HOOKS.after_import(
    'megatron.core.ssm.gated_delta_net',
    'megatron.core.ssm.gated_delta_net.common',
    'mcore_bridge.model.modules.gated_delta_net',
)
def bind_linear_attention(module: ModuleType) -> None:
    """Put the portable versions of fla's three functions directly into the module that calls them.

    We provide no package named `fla`, because transformers would use it too, and compute a wrong loss without an error.
    """
    from swift_guard.portable.kernels import gated_delta

    vars(module).update(
        l2norm=gated_delta.l2norm,
        causal_conv1d=gated_delta.causal_conv1d,
        chunk_gated_delta_rule=gated_delta.chunk_gated_delta_rule,
        HAVE_FLA=True,
    )


@HOOKS.after_import('megatron.core.ssm.mamba_context_parallel')
def bind_partitioned_indices(module: ModuleType) -> None:
    """Supply the native function that upstream uses to find each sample's last token under context parallelism."""
    from swift_guard.portable.kernels.context_parallel import packed_positions

    vars(module).update(tex=SimpleNamespace(thd_get_partitioned_indices=packed_positions))


@HOOKS.provides(
    'mcore_bridge.model.modules.kernels.qsa_block_sparse_attn',
    'megatron.core.inference.contexts.attention_context.triton.tensor_ops',
    'megatron.core.transformer.moe.ops.paged_stash',
)
def replace_triton_modules(name: str) -> ModuleSpec | None:
    """Replace the modules that cannot be imported without Triton, which CPU builds of torch lack.

    No supported layer calls their kernels.
    """
    if find_spec('triton'):
        return None
    return _unsupported_module(name, 'The Triton kernel')


@HOOKS.provides('megatron.core.distributed.fsdp.src.megatron_fsdp.experimental.quantized_dbuffer')
def replace_fp8_buffer_module(name: str) -> ModuleSpec:
    """Replace the module for FP8 weights under FSDP, in which megatron-core 0.21 imports native code."""
    return _unsupported_module(name, "FSDP's")


def _unsupported_module(name: str, description: str) -> ModuleSpec:
    """Return the spec of a module from which any name can be imported, but not called.

    The error message of a call starts with `description`, followed by the name that was called.
    """

    def get_attribute(attribute: str) -> object:
        if attribute.startswith('__'):  # Python looks for optional attributes, such as __path__
            raise AttributeError(attribute)
        return support.unsupported_class(f'{description} {attribute}')

    return synthetic_spec(name, lambda module: setattr(module, '__getattr__', get_attribute))


@HOOKS.before_import(_IMPORTER_OF_NATIVE_MODULE)
def add_empty_native_module() -> None:
    """Register an empty `transformer_engine_torch`, so that Megatron's `multi_latent_attention` can import it."""
    if _NATIVE_MODULE not in sys.modules:
        sys.modules[_NATIVE_MODULE] = _empty_native_module


@HOOKS.after_import(_IMPORTER_OF_NATIVE_MODULE)
def remove_empty_native_module(module: ModuleType) -> None:
    """Remove the empty `transformer_engine_torch`, or Megatron would assume that the native kernels exist."""
    if sys.modules.get(_NATIVE_MODULE) is _empty_native_module:
        del sys.modules[_NATIVE_MODULE]


@HOOKS.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def check_flags(original: Original[None], self: Arguments) -> None:
    """Refuse the flags that need native kernels, and turn off --gradient_accumulation_fusion."""
    support.refuse_unsupported_flags(self)
    # Only apex and Transformer Engine can add a weight gradient directly into Megatron's buffer.
    self.gradient_accumulation_fusion = False
    original(self)


@HOOKS.wraps('mcore_bridge.model.mm_gpts.utils:HuggingFaceVit.prepare_attn_impl?')
def default_to_sdpa(original: Original[None], self: Model) -> None:
    """Let the vision tower use torch's own attention, unless --vit_attn_impl is given."""
    self.config.vit_attn_impl = self.config.vit_attn_impl or 'sdpa'
    original(self)
