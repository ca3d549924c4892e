"""The three fla functions that Megatron's gated delta net calls. Inputs are [batch, tokens, ...]."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_guard.portable.support import refuse

CHUNK = 64


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


def _lengths(x: Tensor, cu_seqlens: Tensor | None) -> list[int]:
    if cu_seqlens is None:
        return [x.shape[1]]
    return [end - start for start, end in itertools.pairwise(cu_seqlens.tolist()) if end > start]


def _spread(x: Tensor, lengths: list[int], gaps: list[int]) -> Tensor:
    """With zeros after each sequence."""
    zeros = x.new_zeros(len(x), max(gaps), *x.shape[2:])
    sequences = zip(x.split(lengths, dim=1), gaps, strict=True)
    return torch.cat([piece for sequence, gap in sequences for piece in (sequence, zeros[:, :gap])], dim=1)


def _close_up(x: Tensor, lengths: list[int], gaps: list[int]) -> Tensor:
    return torch.cat(x.split([size for pair in zip(lengths, gaps, strict=True) for size in pair], dim=1)[::2], dim=1)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, None]:
    width, lengths = weight.shape[1], _lengths(x, cu_seqlens)
    gaps = [width - 1] * len(lengths)
    # Shifted products: conv1d would build a new CPU kernel for every sequence length.
    padded, taps = F.pad(_spread(x, lengths, gaps), (0, 0, width - 1, 0)).float(), weight.float().T.contiguous()
    tokens = padded.shape[1] - width + 1
    output = padded[:, :tokens] * taps[0]
    for tap in range(1, width):
        output = output.addcmul_(padded[:, tap : tap + tokens], taps[tap])
    output = _close_up(output, lengths, gaps)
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
    lengths = _lengths(q, cu_seqlens)
    gaps = [-length % CHUNK for length in lengths]  # a token of zeros leaves the state as it is
    spread = (_spread(x, lengths, gaps).float() for x in (q, k, v, g[..., None], beta[..., None]))
    q32, *others = (x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous() for x in spread)
    output = _delta_rule(q32 * q.shape[-1] ** -0.5, *others, chunks=[-(-length // CHUNK) for length in lengths])
    return _close_up(output.permute(1, 0, 3, 2, 4).flatten(1, 2), lengths, gaps).to(v.dtype), None


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, chunks: list[int]) -> Tensor:
    """Per token: S = exp(g) S; u = beta (v - k S); S += k' u; output q S. Inputs are [chunks, batch, heads, CHUNK, n].

    Within a chunk each u depends linearly on the earlier ones and on the state at the chunk's start. So all chunks are
    solved at once, and only the states are passed on one after another.
    """
    log_decay = g.cumsum(-2)
    # tril before exp too: the upper half would overflow, and poison the gradient.
    between = (log_decay - log_decay.mT).tril().exp().tril()
    since_start = log_decay.exp()
    coupling = (beta * (k @ k.mT) * between).tril(-1)
    identity = torch.eye(CHUNK, device=q.device).expand_as(coupling)
    mixing = torch.linalg.solve_triangular(coupling, identity, upper=False, unitriangular=True) * beta.mT
    until_end = (k * between[..., -1, :, None]).mT
    steps = zip(mixing @ v, mixing * since_start.mT @ k, until_end, since_start[..., -1:, :], strict=True)
    states, updates = [], []
    for count in chunks:
        state = k.new_zeros(*k.shape[1:3], k.shape[-1], v.shape[-1])
        for written, read, keys, decay in itertools.islice(steps, count):
            states.append(state)
            updates.append(written - read @ state)
            state = torch.addcmul(keys @ updates[-1], decay, state)
    return since_start * (q @ torch.stack(states)) + (q @ k.mT * between) @ torch.stack(updates)
