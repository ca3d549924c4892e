"""The three fla functions that Megatron's gated delta net calls. Inputs are [batch, tokens, ...]."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_guard.portable.support import refuse

CHUNK = 64


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


def _per_sequence(function: Callable[..., Tensor], cu_seqlens: Tensor | None, *inputs: Tensor) -> Tensor:
    if cu_seqlens is None:
        return function(*inputs)
    lengths = [end - start for start, end in pairwise(cu_seqlens.tolist()) if end > start]
    sequences = zip(*(x.split(lengths, dim=1) for x in inputs), strict=True)
    return torch.cat([function(*sequence) for sequence in sequences], dim=1)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, None]:
    width = weight.shape[1]

    def convolve(sequence: Tensor) -> Tensor:
        # Shifted products: conv1d would build a new CPU kernel for every sequence length.
        padded = F.pad(sequence.float(), (0, 0, width - 1, 0))
        return sum(padded[:, tap : tap + sequence.shape[1]] * weight[:, tap] for tap in range(width))

    output = _per_sequence(convolve, cu_seqlens, x)
    if bias is not None:
        output = output + bias
    return (F.silu(output) if activation else output).to(x.dtype), None


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, None]:
    if initial_state is not None or output_final_state:
        refuse('Carrying the gated delta state between calls')
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    scaled = q.float() * q.shape[-1] ** -0.5
    output = _per_sequence(_delta_rule, cu_seqlens, scaled, k.float(), v.float(), g.float(), beta.float())
    return output.to(v.dtype), None


def _delta_rule(*inputs: Tensor) -> Tensor:
    """Per token: S = exp(g) S; u = beta (v - k S); S += k' u; output q S.

    Within a chunk each u depends linearly on the earlier ones, so one triangular solve gives them all.
    """
    by_head = [x.transpose(1, 2) for x in inputs]
    batch, heads, _, key_size = by_head[1].shape
    state = by_head[1].new_zeros(batch, heads, key_size, by_head[2].shape[-1])
    outputs = []
    for q, k, v, g, beta in zip(*(x.split(CHUNK, dim=2) for x in by_head), strict=True):
        log_decay = g.cumsum(-1)[..., None]
        # tril before exp too: the upper half would overflow, and poison the gradient.
        between = (log_decay - log_decay.mT).tril().exp().tril()
        since_start = log_decay.exp()
        coupling = (beta[..., None] * (k @ k.mT) * between).tril(-1)
        residual = beta[..., None] * (v - since_start * (k @ state))
        updates = torch.linalg.solve_triangular(coupling, residual, upper=False, unitriangular=True)
        outputs.append(since_start * (q @ state) + (q @ k.mT * between) @ updates)
        state = since_start[..., -1:, :] * state + (k * between[..., -1, :, None]).mT @ updates
    return torch.cat(outputs, dim=2).transpose(1, 2)
