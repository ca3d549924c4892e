"""The probe's child process: attention forward and backward through Transformer Engine, against fp32.

It appends what it learns to a file as it goes, so that the parent knows how far it got before a crash.
"""

import faulthandler
import json
import resource
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import accumulate
from typing import Any

import swift_guard
from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.attention.patch_attention_probe import restrict_flash_version
from swift_guard.upstream import Json, Tensor, torch

# Ragged, with single tokens, and on both sides of the kernels' tile sizes.
LENGTHS = (1, 7, 130, 1, 64, 309)
# Rounding to bf16 costs under 1%; a broken kernel is off by the size of the values.
TOLERANCE = 0.05


def _reference(query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], window: int) -> Tensor:
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(len(sequence))[:, None] - torch.arange(len(sequence))
    visible = (sequence[:, None] == sequence) & (distance >= 0)
    if window >= 0:
        visible &= distance <= window
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum('qhd,khd->hqk', query, key) / query.shape[-1] ** 0.5
    return torch.einsum('hqk,khd->qhd', scores.masked_fill(~visible, -torch.inf).softmax(-1), value).flatten(1)


def _through_te(geometry: Geometry, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    from transformer_engine.pytorch import DotProductAttention

    layer = DotProductAttention(
        geometry.heads,
        (geometry.key_size, geometry.value_size),
        num_gqa_groups=geometry.kv_heads,
        attention_dropout=geometry.dropout,
        window_size=(geometry.window, 0),
    )
    if not geometry.packed:
        return layer(query[:, None], key[:, None], value[:, None], attn_mask_type='causal')[:, 0]
    ends = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32, device=query.device)
    metadata = dict(cu_seqlens_q=ends, cu_seqlens_kv=ends, max_seqlen_q=max(LENGTHS), max_seqlen_kv=max(LENGTHS))
    return layer(query, key, value, qkv_format='thd', attn_mask_type='padding_causal', **metadata)


def find_wrong_numbers(geometry: Geometry, device: str) -> str | None:
    torch.manual_seed(0)
    dtype, tokens = getattr(torch, geometry.dtype), sum(LENGTHS)
    heads = (geometry.heads, geometry.kv_heads, geometry.kv_heads)
    sizes = (geometry.key_size, geometry.key_size, geometry.value_size)
    inputs = [torch.randn(tokens, *shape).to(dtype) for shape in zip(heads, sizes, strict=True)]
    output_gradient = torch.randn(tokens, geometry.heads * geometry.value_size).to(dtype)

    def differentiate(attend: Callable[..., Tensor], *placement: Any) -> list[Tensor]:
        leaves = [x.to(*placement).detach().requires_grad_() for x in inputs]
        output = attend(*leaves)
        gradients = torch.autograd.grad(output, leaves, output_gradient.to(*placement))
        return [x.detach().to('cpu', torch.float32).flatten(1) for x in (output, *gradients)]

    lengths = LENGTHS if geometry.packed else (tokens,)
    actual = differentiate(lambda *qkv: _through_te(geometry, *qkv), device)
    expected = differentiate(lambda q, k, v: _reference(q, k, v, lengths, geometry.window), torch.float32)
    names = ('output', 'query gradient', 'key gradient', 'value gradient')
    for name, got, wanted in zip(names, actual, expected, strict=True):
        if not got.isfinite().all():
            return f'its {name} is not finite'
        # Token by token, so that one bad sequence cannot hide among the good ones.
        sizes = wanted.norm(dim=1)
        error = ((got - wanted).norm(dim=1) / (sizes + sizes.mean())).max().item()
        if error > TOLERANCE and not geometry.dropout:
            return f'its {name} is {error:.0%} away from the fp32 result'
    return None


def _report_selection(report: Callable[..., None]) -> None:
    utils: Any = import_module(backends.UTILS)
    select = utils.get_attention_backend

    def select_and_report(*args: object, **kwargs: object) -> object:
        selection = select(*args, **kwargs)
        report(selected=backends.name_of(selection[0], selection[1], selection[2], selection[4]))
        return selection

    utils.get_attention_backend = select_and_report


def main(request: Json) -> None:
    def report(**facts: object) -> None:
        with open(request['report'], 'a') as file:
            file.write(json.dumps(facts) + '\n')

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    swift_guard.activate()

    if request['device'] != 'cpu':
        torch.cuda.set_device(request['device'])
    torch.ones(1, device=request['device']).item()
    _report_selection(report)
    restrict_flash_version(request['backend'])

    report(started=True)
    # It needs no GIL, and ends this process even if the rank is busy or dead.
    faulthandler.dump_traceback_later(request['timeout'], exit=True)
    try:
        wrong = find_wrong_numbers(Geometry(**request['geometry']), request['device'])
        report(fault=wrong and f'returned wrong numbers: {wrong}')
    except Exception as error:
        report(fault=f'raised {type(error).__name__}: {str(error)[:500]}')


if __name__ == '__main__':
    main(json.loads(sys.argv[1]))
