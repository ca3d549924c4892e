"""CANN's fused operators, in plain torch, as torch_npu documents them."""

import functools
from itertools import pairwise

import torch

_CAUSAL_MODES = (2, 3, 4)  # these take a fixed triangle for their mask, whatever the lengths


def _on_the_host(kernel):
    """Run a kernel on CPU tensors, because each single operation on the simulated device is slow."""

    @functools.wraps(kernel)
    def run(*args, **options):
        (device,) = {each.device for each in args if isinstance(each, torch.Tensor)}
        outputs = kernel(*(each.cpu() if isinstance(each, torch.Tensor) else each for each in args), **options)
        return tuple(each.to(device) for each in outputs)

    return run


@_on_the_host
def npu_rms_norm(x, weight, epsilon=1e-6):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x * scale * weight).to(x.dtype), scale


def npu_swiglu(x, dim=-1):
    gate, value = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * value


def npu_grouped_matmul(x, weight, *, bias, group_list, split_item, group_type, group_list_type):
    assert bias is None and group_list_type == 1, 'only sizes and no bias are simulated'
    sizes = group_list.tolist()
    if group_type == 0:
        return [torch.cat([rows @ matrix for rows, matrix in zip(x[0].split(sizes), weight, strict=True)])]
    return [torch.stack([a @ b for a, b in zip(x[0].split(sizes, dim=1), weight[0].split(sizes), strict=True)])]


def _attend(query, key, value, hidden, scale):
    """Compute attention on [..., heads, tokens, size]. `hidden` marks the keys that a query does not see."""
    key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3).float() for x in (key, value))
    if hidden is None:
        hidden = torch.ones(query.shape[-2], key.shape[-2], device=query.device).triu(1).bool()
    scores = (query.float() @ key.mT * scale).masked_fill(hidden, torch.finfo(torch.float32).min)
    return (scores.softmax(-1) @ value).to(query.dtype)


@_on_the_host
def npu_fusion_attention(query, key, value, heads, layout, *, atten_mask, scale, keep_prob, sparse_mode, **others):
    """Compute attention for padded (SBH) or packed input."""
    assert keep_prob == 1 and others['pse'] is None, 'dropout and position biases are not simulated'
    causal = sparse_mode in _CAUSAL_MODES
    assert causal or (layout == 'SBH' and atten_mask is not None), f'sparse mode {sparse_mode} is not simulated'
    if layout == 'SBH':
        size = query.shape[-1] // heads
        inputs = (x.unflatten(-1, (-1, size)).permute(1, 2, 0, 3) for x in (query, key, value))
        return (_attend(*inputs, None if causal else atten_mask.cpu().bool(), scale).permute(2, 0, 1, 3).flatten(2),)
    cuts = [slice(start, end) for start, end in pairwise([0, *others['actual_seq_qlen']]) if end > start]
    pieces = [_attend(*(x[cut].transpose(0, 1) for x in (query, key, value)), None, scale) for cut in cuts]
    return (torch.cat(pieces, dim=1).transpose(0, 1).contiguous(),)
