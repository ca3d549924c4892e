"""The portable kernels behave like Transformer Engine's own Python code, in everything that Megatron can observe."""

import itertools

import pytest

from tests.harness.backends import REAL_TE
from tests.harness.ranks import run_ranks
from tests.harness.real_te import OLD_TE

PARALLEL_ATTRIBUTES = ('tensor_model_parallel', 'partition_dim', 'partition_stride', 'sequence_parallel')
# A layer's class, its positional sizes, and the values to try for tensor option.
LAYER_GRIDS = [
    ('Linear', (8, 12), {'parallel_mode': (None, 'column', 'row'), 'sequence_parallel': (False, True)}),
    ('Linear', (8, 12), {'parallel_mode': ('column', 'row'), 'return_bias': (True,)}),
    ('Linear', (8, 12), {'bias': (False,)}),
    ('Linear', (8, 13), {'parallel_mode': ('column',)}),
    (
        'LayerNormLinear',
        (8, 12),
        {
            'parallel_mode': ('column',),
            'sequence_parallel': (False, True),
            'normalization': ('LayerNorm', 'RMSNorm'),
            'zero_centered_gamma': (False, True),
        },
    ),
    ('GroupedLinear', (3, 8, 12), {'bias': (False, True), 'parallel_mode': (None, 'column', 'row')}),
    ('LayerNorm', (8,), {'sequence_parallel': (False, True), 'zero_centered_gamma': (False, True)}),
    ('RMSNorm', (8,), {'sequence_parallel': (False, True), 'zero_centered_gamma': (False, True)}),
]


def layer_cases():
    """Return the class, the sizes and the options of every combination in `LAYER_GRIDS`, by a readable name."""
    cases = {}
    for kind, sizes, choices in LAYER_GRIDS:
        for values in itertools.product(*choices.values()):
            options = dict(zip(choices, values, strict=True))
            description = ' '.join(f'{name}={value}' for name, value in options.items())
            cases[f'{kind} {description}'] = (kind, sizes, options)
    return cases


LAYERS = layer_cases()


def parallel_attributes(parameter):
    return [getattr(parameter, name, None) for name in PARALLEL_ATTRIBUTES]


def numbers(*tensors):
    return [number for tensor in tensors for number in tensor.detach().float().flatten().tolist()]


def layer_facts(kind, sizes, options):
    """Return a layer's state dict layout, its parameters' attributes, and the numbers of one training pass."""
    import torch
    from transformer_engine import pytorch

    if kind in ('Linear', 'LayerNormLinear'):  # Megatron gives an expert's layer no group
        options = {**options, 'tp_group': torch.distributed.group.WORLD, 'tp_size': 2}
    try:
        layer = getattr(pytorch, kind)(*sizes, **options, params_dtype=torch.float32, device='cpu')
    except (AssertionError, ValueError):
        return {'state': 'refused', 'attributes': None, 'numbers': []}
    torch.manual_seed(torch.distributed.get_rank())
    for parameter in layer.parameters():
        parameter.data.normal_()
    x = torch.randn(6, getattr(layer, 'in_features', 8), requires_grad=True)
    output = layer(x, [4, 0, 2]) if kind == 'GroupedLinear' else layer(x)
    output = sum(output) if options.get('return_bias') else output
    output.backward(torch.randn(output.shape))
    return {
        'state': [(name, list(tensor.shape), str(tensor.dtype)) for name, tensor in layer.state_dict().items()],
        'attributes': [(name, parallel_attributes(parameter)) for name, parameter in layer.named_parameters()],
        'numbers': numbers(output, x.grad, *(parameter.grad for parameter in layer.parameters())),
    }


def adam_facts(dtype, options):
    """Return Adam's state layout, the dtypes in which it accepts state, and its numbers after three steps."""
    import torch
    from transformer_engine.pytorch.optimizers import FusedAdam

    def typed(state):
        return {name: str(tensor.dtype) for name, tensor in state.items()}

    def accepts(name, given):
        try:
            adam.set_scaled_state(weight, name, torch.zeros(16, dtype=given))
        except AssertionError:
            return False
        return True

    torch.manual_seed(0)
    weight = torch.randn(16).to(getattr(torch, dtype))
    options = {name: getattr(torch, value) if isinstance(value, str) else value for name, value in options.items()}
    try:
        adam = FusedAdam([weight], lr=0.1, weight_decay=0.1, use_decoupled_grad=True, **options)
    except RuntimeError:
        return {'state': 'refused', 'attributes': None, 'numbers': []}
    for _ in range(3):
        weight.decoupled_grad = torch.randn(16)
        adam.step()
    saved = adam.state_dict()
    results = numbers(weight, *(tensor for tensor in saved['state'][0].values() if tensor.is_floating_point()))
    kinds = (torch.float32, torch.bfloat16, torch.int16)
    return {
        'state': (typed(adam.state[weight]), typed(saved['state'][0]), saved['param_groups']),
        'attributes': {name: [accepts(name, given) for given in kinds] for name in list(adam.state[weight])},
        'numbers': results,
    }


ADAMS = {
    f'FusedAdam {dtype} {options}': (dtype, options)
    for dtype in ('float32', 'bfloat16')
    for options in (
        {},
        {'adam_w_mode': False},
        {'master_weights': True},
        {'master_weights': True, 'store_param_remainders': True},
        {'master_weights': True, 'exp_avg_dtype': 'bfloat16', 'exp_avg_sq_dtype': 'bfloat16'},
        {'master_weights': True, 'master_weight_dtype': 'bfloat16'},
    )
}


def permutation_facts():
    """Return the outputs and gradients of sorting tokens by expert and merging them again."""
    import torch
    from transformer_engine.pytorch import permutation

    torch.manual_seed(0)
    tokens = torch.randn(5, 8, requires_grad=True)
    scores = torch.rand(5, 4, requires_grad=True)
    routes = scores >= scores.topk(2).values[:, -1:]
    rows, weights, order = permutation.moe_permute_with_probs(tokens, scores, routes, num_out_tokens=10)
    chunks = routes.sum(0), torch.tensor([2, 0, 3, 1])
    resorted = permutation.moe_sort_chunks_by_index_with_probs(rows, weights, *chunks)
    merged = permutation.moe_unpermute(rows * weights[:, None], order, restore_shape=tokens.shape)
    sum((tensor * torch.randn(tensor.shape)).sum() for tensor in (merged, *resorted)).backward()
    return {'state': None, 'attributes': None, 'numbers': numbers(rows, *resorted, merged, tokens.grad, scores.grad)}


def attention_facts(packed, softmax_type='vanilla'):
    """Return the attention layer's shapes, its parameters' attributes, and the numbers of one training pass."""
    import torch
    from transformer_engine.pytorch import DotProductAttention

    torch.manual_seed(0)
    token_axes = (9,) if packed else (9, 2)
    inputs = [torch.randn(*token_axes, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    ends = torch.tensor([0, 4, 5, 9], dtype=torch.int32)
    bounds = {'cu_seqlens_q': ends, 'cu_seqlens_kv': ends, 'max_seqlen_q': 4, 'max_seqlen_kv': 4}
    layout = {'qkv_format': 'thd', 'attn_mask_type': 'padding_causal', **bounds} if packed else {}
    layer = DotProductAttention(4, 8, num_gqa_groups=2, window_size=(2, 0), softmax_type=softmax_type)
    for sinks in layer.parameters():
        sinks.data = torch.arange(4.0) - 1
    output = layer(*inputs, **layout)
    output.backward(torch.randn(output.shape))
    return {
        'state': (list(output.shape), [(name, list(tensor.shape)) for name, tensor in layer.named_parameters()]),
        'attributes': [parallel_attributes(parameter) for parameter in layer.parameters()],
        'numbers': numbers(output, *(tensor.grad for tensor in (*inputs, *layer.parameters()))),
    }


def all_facts():
    """Return the facts of every case, from whichever `transformer_engine` this rank imports."""
    import torch

    torch.distributed.init_process_group('gloo')
    return {
        **{name: layer_facts(*layer) for name, layer in LAYERS.items()},
        **{name: adam_facts(*adam) for name, adam in ADAMS.items()},
        **{f'attention packed={packed}': attention_facts(packed) for packed in (False, True)},
        **{f'attention with {kind} sinks': attention_facts(False, kind) for kind in ('learnable', 'off-by-one')},
        'permutation': permutation_facts(),
    }


@pytest.mark.parametrize('version', REAL_TE)
def test_the_portable_kernels_behave_like_the_real_engine(hopper, version):
    portable_facts = run_ranks(all_facts, ranks=2).succeeded().results[1]
    real_facts = run_ranks(all_facts, ranks=2, import_path=hopper(version)).succeeded().results[1]
    differences = {}
    for name, real in real_facts.items():
        expected = {**real, 'numbers': pytest.approx(real['numbers'], rel=1e-4, abs=1e-5)}
        for key in real:
            if portable_facts[name][key] != expected[key]:
                differences[name, key] = (portable_facts[name][key], real[key])

    # The portable kernels follow the newer release, in which an expert's parameters have no parallel attributes.
    known_differences = {
        (name, 'attributes') for name in LAYERS if name.startswith('GroupedLinear') and version == OLD_TE
    }
    assert known_differences <= differences.keys()
    assert not {key: both for key, both in differences.items() if key not in known_differences}
