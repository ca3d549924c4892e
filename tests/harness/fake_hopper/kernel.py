"""The one attention kernel behind every fake backend, and the ways in which it can be broken."""

import ctypes
import os
import sys
import time
from itertools import pairwise

import torch


def _misbehave(backend, direction):
    """Record the call, and act out the fault in FAKE_FAULTS. Return True if the result should be wrong."""
    in_probe = 'probe_child' in sys.argv[0]
    if 'FAKE_CALLS' in os.environ:
        with open(os.environ['FAKE_CALLS'], 'a') as file:
            file.write(f'{"probe" if in_probe else "train"} {backend} {direction} {os.getpid()}\n')
    faults = dict(entry.split(':') for entry in os.environ.get('FAKE_FAULTS', '').split(',') if entry)
    fault = faults.get(backend)
    if fault == 'segfault':
        ctypes.string_at(0)
    if fault == 'hang':
        time.sleep(3600)
    if fault == 'raise' or (fault == f'raise-in-training-{direction}' and not in_probe):
        raise ValueError('basic_string::_M_create')
    return fault == f'wrong-{direction}'


def _sequences(cu_seqlens, *tensors):
    """Yield each sequence's tensors in fp32, as [..., heads, tokens, size]. Without boundaries, yield the batch."""
    cuts = [slice(None)] if cu_seqlens is None else [slice(*ends) for ends in pairwise(cu_seqlens.tolist())]
    heads = tensors[0].shape[-2]
    for cut in cuts:
        yield [x[cut].float().repeat_interleave(heads // x.shape[-2], dim=-2).transpose(-2, -3) for x in tensors]


def _weights(q, k):
    future = torch.ones(q.shape[-2], q.shape[-2]).triu(1).bool()
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1)


def _join(pieces, like):
    joined = torch.cat([piece.transpose(-2, -3) for piece in pieces])
    return joined.unflatten(-2, (like.shape[-2], -1)).sum(-2).to(like.dtype).contiguous()


def forward(backend, q, k, v, cu_seqlens):
    """Compute causal attention."""
    wrong = _misbehave(backend, 'forward')
    output = _join([_weights(query, key) @ value for query, key, value in _sequences(cu_seqlens, q, k, v)], q)
    if wrong:
        output[0] = 0  # one sequence of one token
    return output


def backward(backend, output_gradient, q, k, v, cu_seqlens):
    """Compute the gradients of q, k and v by formula, because autograd is off inside a registered operator."""
    wrong = _misbehave(backend, 'backward')
    pieces = []
    for query, key, value, dout in _sequences(cu_seqlens, q, k, v, output_gradient):
        weights, dweights = _weights(query, key), dout @ value.mT
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True)) / q.shape[-1] ** 0.5
        pieces.append((dscores @ key, dscores.mT @ query, weights.mT @ dout))
    dq, dk, dv = (_join(parts, like) for parts, like in zip(zip(*pieces, strict=True), (q, k, v), strict=True))
    return dq, 3 * dk if wrong else dk, dv


def differentiable(run_forward, run_backward):
    """Return an autograd function made of these two kernels."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return run_forward(*inputs)

        @staticmethod
        def backward(ctx, output_gradient):
            return *run_backward(output_gradient, *ctx.saved_tensors), None

    return Attention.apply
