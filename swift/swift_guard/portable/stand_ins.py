"""Put the portable kernels where upstream looks for Transformer Engine, fla and Triton."""

from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

from swift_guard.patching import Hooks
from swift_guard.patching.importer import synthetic_spec
from swift_guard.portable import support
from swift_guard.upstream import Arguments, Model, Original

HOOKS = Hooks('portable-kernels')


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
    if find_spec('triton'):
        return None

    def refusing(attribute: str) -> object:
        if attribute.startswith('__'):
            raise AttributeError(attribute)
        return support.unsupported(f'The Triton kernel {attribute}')

    return synthetic_spec(name, lambda module: setattr(module, '__getattr__', refusing))


@HOOKS.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def check_flags(original: Original[None], self: Arguments) -> None:
    support.refuse_unsupported_flags(self)
    # Only apex and Transformer Engine can add a weight gradient straight into Megatron's buffer.
    self.gradient_accumulation_fusion = False
    original(self)


@HOOKS.wraps('mcore_bridge.model.mm_gpts.utils:HuggingFaceVit.prepare_attn_impl')
def default_to_sdpa(original: Original[None], self: Model) -> None:
    self.config.vit_attn_impl = self.config.vit_attn_impl or 'sdpa'
    original(self)
