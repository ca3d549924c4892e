"""Each portable kernel equals the slow, obvious formula. `make gpu-check` runs the same tests on a GPU."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from swift_guard import SwiftGuardError
from swift_guard.portable.kernels import attention, gated_delta, linear, norm, optimizers, permutation


@pytest.fixture(params=['cpu', pytest.param('cuda', marks=pytest.mark.accelerator)], autouse=True)
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield


def assert_same_values_and_gradients(actual, expected, inputs):
    assert_close(actual, expected, atol=2e-5, rtol=1e-4)
    output_gradient = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def boundaries(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def token_by_token_attention(q, k, v, lengths, window, sinks=None):
    """Compute causal attention for one query at a time, over the earlier keys of its own sequence."""
    starts = []  # for each token, where its sequence starts
    for length in lengths:
        starts += [len(starts)] * length
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    rows = []
    for token, start in enumerate(starts):
        seen = slice(max(start, token - window), token + 1)
        scores = (torch.einsum('hd,thd->ht', q[token], k[seen]) / q.shape[-1] ** 0.5).exp()
        weights = scores / (scores.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None]))
        rows.append(torch.einsum('ht,thd->hd', weights, v[seen]).flatten())
    return torch.stack(rows)


@pytest.mark.parametrize('window', [None, 2])
def test_packed_attention(window):
    lengths = [5, 1, 9]
    q, k, v = (torch.randn(15, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    layer = attention.DotProductAttention(4, 8, window_size=window and (window, 0))
    cu = boundaries(lengths)
    actual = layer(q, k, v, attn_mask_type='padding_causal', qkv_format='thd', cu_seqlens_q=cu, cu_seqlens_kv=cu)
    assert_same_values_and_gradients(actual, token_by_token_attention(q, k, v, lengths, window or 99), (q, k, v))


def test_packed_attention_with_sinks(monkeypatch):
    q, k, v = (torch.randn(15, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    monkeypatch.setattr(torch.cuda, 'current_device', lambda: q.device)
    layer = attention.DotProductAttention(4, 8, window_size=(3, 0), softmax_type='learnable')
    cu = boundaries([5, 1, 9])
    sinks = torch.nn.init.normal_(layer.softmax_offset)
    actual = layer(q, k, v, attn_mask_type='padding_causal', qkv_format='thd', cu_seqlens_q=cu, cu_seqlens_kv=cu)
    assert_same_values_and_gradients(actual, token_by_token_attention(q, k, v, [5, 1, 9], 3, sinks), (q, k, v, sinks))


def test_attention_honours_a_mask_only_where_transformer_engine_does():
    q, k, v = (torch.randn(6, 1, 2, 8) for _ in range(3))
    padding = (torch.arange(6) >= 4).view(1, 1, 1, 6)
    layer = attention.DotProductAttention(2, 8)
    assert_close(layer(q, k, v, padding, attn_mask_type='causal'), layer(q, k, v, attn_mask_type='causal'))
    assert_close(layer(q, k, v, padding, attn_mask_type='padding'), layer(q, k[:4], v[:4], attn_mask_type='no_mask'))


def token_by_token_delta_rule(q, k, v, g, beta):
    """Apply the gated delta rule to one sequence, one token at a time."""
    state = q.new_zeros(q.shape[1], q.shape[2], v.shape[2])
    rows = []
    for t in range(len(q)):
        state = state * g[t].exp()[:, None, None]
        update = beta[t, :, None] * (v[t] - torch.einsum('hk,hkv->hv', k[t], state))
        state = state + k[t, :, :, None] * update[:, None]
        rows.append(torch.einsum('hk,hkv->hv', q[t], state) / q.shape[2] ** 0.5)
    return torch.stack(rows)


@pytest.mark.parametrize('decay', [0.1, 20])
def test_gated_delta_rule(decay):
    lengths = [1, 150, 64]
    q, k = (F.normalize(torch.randn(215, 2, 8), dim=-1) for _ in range(2))
    inputs = [
        x.requires_grad_() for x in (q, k, torch.randn(215, 2, 4), -decay * torch.rand(215, 2), torch.rand(215, 2))
    ]
    actual, _ = gated_delta.chunk_gated_delta_rule(*(x[None] for x in inputs), cu_seqlens=boundaries(lengths))
    sequences = zip(*(x.split(lengths) for x in inputs), strict=True)
    expected = torch.cat([token_by_token_delta_rule(*sequence) for sequence in sequences])
    assert_same_values_and_gradients(actual[0], expected, inputs)


def test_causal_convolution_stops_at_sequence_boundaries(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', False)
    x = torch.randn(1, 9, 6, requires_grad=True)
    weight = torch.randn(6, 4, requires_grad=True)
    actual, _ = gated_delta.causal_conv1d(x, weight, activation='silu', cu_seqlens=boundaries([2, 7]))
    pieces = [F.conv1d(F.pad(piece.mT, (3, 0)), weight[:, None], groups=6).mT for piece in x.split([2, 7], dim=1)]
    assert_same_values_and_gradients(actual, F.silu(torch.cat(pieces, dim=1)), (x, weight))


def test_norms_read_zero_centered_gamma_at_each_call():
    x = torch.randn(3, 8)
    layer = norm.RMSNorm(8, zero_centered_gamma=True)
    assert_close(layer(x), x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt())
    layer.zero_centered_gamma = False
    assert not layer(x).any()
    assert_close(norm.LayerNorm(8)(x), F.layer_norm(x, (8,)))


def test_state_has_transformer_engines_names_and_order():
    layer = linear.LayerNormLinear(4, 6, normalization='RMSNorm')
    assert list(layer.state_dict()) == ['layer_norm_weight', 'weight', 'bias', '_extra_state']
    assert list(linear.GroupedLinear(2, 4, 6, bias=False).state_dict()) == ['weight0', 'weight1', '_extra_state']


def test_an_expert_without_tokens_gets_a_zero_gradient():
    layer = linear.GroupedLinear(2, 4, 6, bias=False)
    x = torch.randn(3, 4)
    output = layer(x, [0, 3])
    output.sum().backward()
    assert_close(output, x @ layer.weight1.T)
    assert_close(layer.weight0.grad, torch.zeros(6, 4))


def test_an_unknown_layer_option_is_refused():
    with pytest.raises(SwiftGuardError, match='delay_wgrad_compute is not supported'):
        linear.Linear(4, 4, delay_wgrad_compute=True)


def test_permutation_sorts_by_expert_and_merges_back():
    tokens = torch.randn(3, 4)
    probs = torch.rand(3, 2)
    routed = torch.tensor([[0, 1], [1, 1], [1, 0]]).bool()
    rows, row_probs, routes = permutation.moe_permute_with_probs(tokens, probs, routed)
    assert_close(rows, tokens[[1, 2, 0, 1]])
    assert_close(row_probs, probs[[1, 2, 0, 1], [0, 0, 1, 1]])
    merged = permutation.moe_unpermute(rows, routes, merging_probs=probs, restore_shape=tokens.shape)
    assert_close(merged, tokens * (probs * routed).sum(1, keepdim=True))


@pytest.mark.parametrize('remainders', [False, True])
def test_adam_keeps_an_fp32_master_of_a_bf16_parameter_across_a_reload(remainders):
    param = torch.randn(1000).bfloat16()
    master = param.float()
    options = {'lr': 1e-3, 'weight_decay': 0.1}
    expected = torch.optim.AdamW([master], **options)
    state = None
    for _ in range(20):
        actual = optimizers.FusedAdam(
            [param], **options, master_weights=True, use_decoupled_grad=True, store_param_remainders=remainders
        )
        if state:
            actual.load_state_dict(state)
        param.decoupled_grad = master.grad = torch.randn(1000)
        actual.step()
        expected.step()
        state = actual.state_dict()
    stored = actual.get_unscaled_state(param, 'master_param')
    assert_close(optimizers._join_master(param, stored) if remainders else stored, master)
    assert_close(param, master.bfloat16())


def assert_close_in_bf16(actual, expected, inputs):
    output_gradient = torch.randn_like(actual)
    assert_close(actual, expected.bfloat16(), atol=5e-2, rtol=2e-2)
    gradients = [torch.autograd.grad(output, inputs, output_gradient.to(output.dtype)) for output in (actual, expected)]
    assert_close(*gradients, atol=1e-1, rtol=3e-2)


def test_packed_attention_in_bf16():
    """On a GPU, this test runs torch's flash kernel for packed sequences."""
    lengths = [5, 1, 30]
    layer = attention.DotProductAttention(4, 16, window_size=(-1, 0))
    inputs = [torch.randn(36, heads, 16, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
    cu = boundaries(lengths)
    bounds = {'cu_seqlens_q': cu, 'cu_seqlens_kv': cu, 'max_seqlen_q': 30, 'max_seqlen_kv': 30}
    actual = layer(*inputs, attn_mask_type='padding_causal', qkv_format='thd', **bounds)
    assert_close_in_bf16(actual, token_by_token_attention(*(x.float() for x in inputs), lengths, 99), inputs)


@pytest.mark.parametrize(
    'window, causal, allowed', [((-1, 0), True, True), ((0, 0), True, False), ((-1, 0), False, False)]
)
def test_the_flash_kernel_is_not_used_for_a_window_that_it_would_ignore(window, causal, allowed, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda: (9, 0))
    on_a_gpu = SimpleNamespace(element_size=lambda: 2, shape=(36, 4, 16), device=SimpleNamespace(type='cuda'))
    layer = attention.DotProductAttention(4, 16, window_size=window)
    assert layer._can_use_flash_kernel(on_a_gpu, on_a_gpu, causal) == allowed


@pytest.mark.parametrize('counts', [[3, 0, 18, 0], [0, 0, 0, 0]])
def test_grouped_experts_in_bf16(counts):
    layer = linear.GroupedLinear(4, 16, 24, bias=False, params_dtype=torch.bfloat16)
    x = torch.randn(sum(counts), 16, dtype=torch.bfloat16, requires_grad=True)
    products = [run.float() @ weight.float().T for run, weight in zip(x.split(counts), layer.parameters(), strict=True)]
    assert_close_in_bf16(layer(x, counts), torch.cat(products), [x, *layer.parameters()])


def test_rms_norm_gradients():
    x = torch.randn(5, 3, 8, requires_grad=True)
    weight = torch.randn(8, requires_grad=True)
    expected = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight
    assert_same_values_and_gradients(norm.normalize(x, weight, None, 1e-5, False), expected, (x, weight))
