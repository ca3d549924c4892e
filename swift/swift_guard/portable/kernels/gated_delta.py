"""Implement the three functions of fla (flash-linear-attention) that Megatron's gated delta net calls.

With `cu_seqlens`, the token axis holds several packed sequences. To keep them apart, the functions insert tokens of
zeros after each sequence, compute on the resulting row, and then remove those tokens again.
"""

from itertools import islice, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_guard.common import run_state
from swift_guard.portable.support import refuse

CHUNK = 64  # how many tokens of the delta rule are solved together


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """Scale the vectors along the last axis to length 1, computing in fp32."""
    x_fp32 = x.float()
    return (x_fp32 * torch.rsqrt(x_fp32.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, None]:
    """Convolve each channel with its own filter, over the current token and the ones before it.

    `x` and the output are [batch, tokens, channels], and `weight` is [channels, width]. Any activation means SiLU.
    The second result is fla's final state, which is not computed here.
    """
    width = weight.shape[1]
    lengths = _sequence_lengths(x, cu_seqlens)
    # With `width - 1` zeros before every sequence, no filter reaches back into the previous one.
    gaps = [width - 1] * len(lengths)
    padded = F.pad(_insert_gaps(x, lengths, gaps), (0, 0, width - 1, 0)).float()
    taps = weight.float().T.contiguous()  # [width, channels]

    # This is a sum of shifted products, because `conv1d` would build a new CPU kernel for every sequence length.
    tokens = padded.shape[1] - width + 1
    output = padded[:, :tokens] * taps[0]  # [batch, tokens with gaps, channels]
    for tap in range(1, width):
        output = output.addcmul_(padded[:, tap : tap + tokens], taps[tap])

    output = _remove_gaps(output, lengths, gaps)
    if bias is not None:
        output = output + bias
    if activation:
        output = F.silu(output)
    return output.to(x.dtype), None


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
    """Compute linear attention by the gated delta rule, in fp32.

        q, k      [batch, tokens, heads, key_size]
        v         [batch, tokens, heads, value_size], which is also the shape of the output
        g         [batch, tokens, heads], the logarithm of the factor by which the state decays at each token
        beta      [batch, tokens, heads], how strongly each token is written to the state

    The second result is fla's final state, which is not computed here.
    """
    if initial_state is not None or output_final_state:
        refuse('Carrying the gated delta state between calls')
    if use_qk_l2norm_in_kernel:
        q = l2norm(q)
        k = l2norm(k)

    # Fill each sequence up to a multiple of CHUNK. A token of zeros leaves the state as it is.
    lengths = _sequence_lengths(q, cu_seqlens)
    gaps = [-length % CHUNK for length in lengths]
    chunks_per_sequence = [(length + gap) // CHUNK for length, gap in zip(lengths, gaps, strict=True)]

    def to_chunks(x: Tensor) -> Tensor:
        x = _insert_gaps(x, lengths, gaps).float()
        x = x.unflatten(1, (-1, CHUNK))  # [batch, chunks, CHUNK, heads, size]
        return x.permute(1, 0, 3, 2, 4).contiguous()  # [chunks, batch, heads, CHUNK, size]

    q_chunks, k_chunks, v_chunks, g_chunks, beta_chunks = map(to_chunks, (q, k, v, g[..., None], beta[..., None]))
    scale = q.shape[-1] ** -0.5
    output = _delta_rule(q_chunks * scale, k_chunks, v_chunks, g_chunks, beta_chunks, chunks_per_sequence)

    # The axes go back to [batch, chunks, CHUNK, heads, value_size], and then the chunks are joined.
    return _remove_gaps(output.permute(1, 0, 3, 2, 4).flatten(1, 2), lengths, gaps).to(v.dtype), None


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks_per_sequence: list[int]) -> Tensor:
    """Apply the gated delta rule to inputs of shape [chunks, batch, heads, CHUNK, size]. For g and beta, size is 1.

    Each head has a state S of shape [key_size, value_size], which is zero at the start of a sequence. For each token:

        S = exp(g) * S             decay the state
        u = beta * (v - k @ S)     compute the update
        S = S + k.T @ u            write it to the state
        output = q @ S

    Within a chunk, each u depends linearly on the earlier ones and on the state at the chunk's start. So one triangular
    solve covers all tokens of all chunks, and only the states must be passed from chunk to chunk in a loop.

    In the shapes below, `...` stands for [chunks, batch, heads].
    """
    log_decay = g.cumsum(-2)  # [..., CHUNK, 1]
    # Entry (i, j) is the decay from token j to token i. The upper half is zeroed before `exp` too, because it would
    # overflow there and make the gradient NaN.
    decay_between = (log_decay - log_decay.mT).tril().exp().tril()  # [..., CHUNK, CHUNK]
    decay_since_start = log_decay.exp()  # [..., CHUNK, 1]

    # The updates of a chunk that starts with the state S solve:
    #     (I + coupling) @ u = beta * (v - decay_since_start * k @ S)
    # `mixing` is the inverse of (I + coupling) with beta multiplied in. `unitriangular` supplies the I.
    coupling = (beta * (k @ k.mT) * decay_between).tril(-1)  # [..., CHUNK, CHUNK]
    identity = torch.eye(CHUNK, device=q.device).expand_as(coupling)
    mixing = torch.linalg.solve_triangular(coupling, identity, upper=False, unitriangular=True) * beta.mT

    # So u = mixed_values - mixed_keys @ S, and the next chunk's state is chunk_decay * S + keys_at_end @ u.
    keys_at_end = (k * decay_between[..., -1, :, None]).mT  # [..., key_size, CHUNK]
    mixed_values = mixing @ v  # [..., CHUNK, value_size]
    mixed_keys = (mixing * decay_since_start.mT) @ k  # [..., CHUNK, key_size]
    chunk_decay = decay_since_start[..., -1:, :]  # [..., 1, 1]

    chunks = zip(mixed_values, mixed_keys, keys_at_end, chunk_decay, strict=True)
    start_states = []
    updates = []
    for chunk_count in chunks_per_sequence:
        state = k.new_zeros(*k.shape[1:3], k.shape[-1], v.shape[-1])  # [batch, heads, key_size, value_size]
        for values, keys, end_keys, decay in islice(chunks, chunk_count):
            start_states.append(state)
            update = values - keys @ state  # [batch, heads, CHUNK, value_size]
            updates.append(update)
            state = torch.addcmul(end_keys @ update, decay, state)

    # A query reads the state at its chunk's start, and the updates of that chunk up to its own token.
    from_earlier_chunks = decay_since_start * (q @ torch.stack(start_states))
    from_this_chunk = ((q @ k.mT) * decay_between) @ torch.stack(updates)
    return from_earlier_chunks + from_this_chunk  # [..., CHUNK, value_size]


def _sequence_lengths(x: Tensor, cu_seqlens: Tensor | None) -> list[int]:
    """Return the lengths of the sequences in [batch, tokens, ...], without the empty ones."""
    if cu_seqlens is None:
        return [x.shape[1]]
    boundaries = run_state.on_the_host(cu_seqlens).tolist()
    return [end - start for start, end in pairwise(boundaries) if end > start]


def _insert_gaps(x: Tensor, lengths: list[int], gaps: list[int]) -> Tensor:
    """Insert `gaps[i]` tokens of zeros after sequence i of [batch, tokens, ...]."""
    zeros = x.new_zeros(len(x), max(gaps), *x.shape[2:])
    pieces = []
    for sequence, gap in zip(x.split(lengths, dim=1), gaps, strict=True):
        pieces.append(sequence)
        pieces.append(zeros[:, :gap])
    return torch.cat(pieces, dim=1)


def _remove_gaps(x: Tensor, lengths: list[int], gaps: list[int]) -> Tensor:
    """Remove the tokens that `_insert_gaps` has inserted."""
    piece_lengths = []
    for length, gap in zip(lengths, gaps, strict=True):
        piece_lengths.append(length)
        piece_lengths.append(gap)
    sequences = x.split(piece_lengths, dim=1)[::2]
    return torch.cat(sequences, dim=1)
