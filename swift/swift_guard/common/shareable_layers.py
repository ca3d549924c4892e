"""The classes of which a decoder must consist if its prefixes are to be shared.

With a shared prefix, a layer sees each sequence without its beginning. That is correct only for code that treats each
token by itself, and for the few kernels that share-prefix calls with complete sequences. Any other code that mixes
tokens would train wrongly without an error, so a class is safe only if it is listed here.

To list a class, read its forward pass, add its name, and run tests/conformance/test_shared_prefixes.py.
"""

from collections.abc import Iterator

from swift_guard.upstream import Model, torch

# Names are matched within these packages. MindSpeed and the portable backend supply classes under Megatron's names.
_PACKAGES = (
    'megatron.core.',
    'mcore_bridge.',
    'mindspeed.',
    'transformer_engine.',
    'swift_guard.portable.',
    'peft.',
    'torch.nn.',
)
_STRUCTURE = (
    'TransformerBlock',
    'Qwen3VLTransformerBlock',
    'TransformerLayer',
    'ModuleList',
    'ModuleDict',
    'ParameterDict',
    'Identity',
    'IdentityOp',
    'IdentityFuncOp',
    'Dropout',  # only with a probability of 0
)
# Each of these mixes tokens only in its `core_attention`.
_ATTENTION = (
    'SelfAttention',
    'GatedSelfAttention',
    'MLASelfAttention',
    'Glm4SelfAttention',
    'MinimaxM2SelfAttention',
    'OLMoESelfAttention',
)
# This class mixes tokens only in `causal_conv1d` and `chunk_gated_delta_rule`. Its `conv1d` only holds the weights.
_LINEAR_ATTENTION = ('GatedDeltaNet',)
_MLPS = ('MLP', 'Glm4MLP', 'MoELayer', 'TopKRouter', 'SharedExpertMLP', 'TEGroupedMLP', 'GroupedMLP', 'SequentialMLP')
_LINEAR_LAYERS = (
    'Linear',
    'ColumnParallelLinear',
    'RowParallelLinear',
    'TELinear',
    'TEColumnParallelLinear',
    'TELayerNormColumnParallelLinear',
    'TERowParallelLinear',
    'TEGroupedLinear',
    'TEColumnParallelGroupedLinear',
    'TERowParallelGroupedLinear',
    'LoraParallelLinear',
    'NpuGroupedLoraLinear',
    'ModulesToSaveWrapper',
)
_NORMS = ('RMSNorm', 'LayerNorm', 'Layernorm', 'L2Norm', 'Qwen3NextRMSNorm')
_LISTED = frozenset((*_STRUCTURE, *_ATTENTION, *_LINEAR_ATTENTION, *_MLPS, *_LINEAR_LAYERS, *_NORMS))


def _is_one_of(module: Model, names: tuple[str, ...] | frozenset[str]) -> bool:
    cls = type(module)
    return cls.__name__ in names and cls.__module__.startswith(_PACKAGES)


def has_linear_attention(layer: Model) -> bool:
    """Return whether this decoder layer has a gated delta net in place of attention."""
    return _is_one_of(layer.self_attention, _LINEAR_ATTENTION)


def _modules_on_distinct_tokens(module: Model) -> Iterator[Model]:
    """Yield the module and its descendants, except those that are called with complete sequences or not at all."""
    yield module
    for name, child in module.named_children():
        if name == 'core_attention' and _is_one_of(module, _ATTENTION) and _is_plain_attention(child):
            continue
        if name == 'conv1d' and _is_one_of(module, _LINEAR_ATTENTION):
            continue
        yield from _modules_on_distinct_tokens(child)


def _is_plain_attention(kernel: Model) -> bool:
    """Return whether this kernel needs only queries, keys and values. Sparse attention takes further inputs."""
    return _is_one_of(kernel, ('TEDotProductAttention', 'DotProductAttention'))


def obstacle(part: Model) -> str | None:
    """Return why this decoder or output layer cannot run on distinct tokens, or None."""
    for module in _modules_on_distinct_tokens(part):
        cls = type(module)
        if not _is_one_of(module, _LISTED):
            return f'the model has a layer of the class {cls.__module__}.{cls.__name__}, which is not listed as safe'
        if isinstance(module, torch.nn.Dropout) and module.p:
            return 'dropout gives each copy of a prefix other activations. For LoRA, pass --lora_dropout 0'
    return None
