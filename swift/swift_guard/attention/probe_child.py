"""The probe's child process: run attention forward and backward through Transformer Engine, and compare with fp32.

The child appends a line of JSON to the report file at each stage, so the parent knows how far it got before a crash:

    {"started": true}          the imports and the device work, and the test begins
    {"selected": "flash_3"}    the backend that Transformer Engine has chosen, or null if it has found no usable one
    {"fault": null}            the test has finished: null if it passed, or else what went wrong
"""

import faulthandler
import json
import resource
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import swift_guard
from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.attention.patch_attention_probe import restrict_flash_version
from swift_guard.upstream import Json, Tensor, torch

# The lengths of the test sequences, in tokens. They are uneven, include single tokens, and lie both below and above the
# kernels' tile sizes.
_SEQUENCE_LENGTHS = (1, 7, 130, 1, 64, 309)
# The largest relative error that a token may have. Rounding to bf16 causes less than 1%, while a broken kernel's error
# is about as large as the values themselves.
_TOLERANCE = 0.05
_MAX_ERROR_CHARACTERS = 500  # of an exception's text in the report


def main(request: Json) -> None:
    """Test the backend that the parent's request names, and report each stage."""
    report = partial(_append_to_report, request['report'])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is an expected outcome, and needs no core dump
    swift_guard.activate()

    # Use the device before reporting the start, so that an unusable device is not blamed on the kernel.
    device = request['device']
    if device != 'cpu':
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()

    _report_selected_backend(report)
    restrict_flash_version(request['backend'])

    report(started=True)
    # This timer does not need the GIL, so it ends a hung child even if the rank is busy or dead.
    faulthandler.dump_traceback_later(request['timeout'], exit=True)
    try:
        problem = find_wrong_numbers(Geometry(**request['geometry']), device)
        if problem:
            report(fault=f'returned wrong numbers: {problem}')
        else:
            report(fault=None)
    except Exception as error:
        report(fault=f'raised {type(error).__name__}: {str(error)[:_MAX_ERROR_CHARACTERS]}')


def _append_to_report(path: str, **entries: object) -> None:
    with open(path, 'a') as file:
        file.write(json.dumps(entries) + '\n')


def _report_selected_backend(report: Callable[..., None]) -> None:
    """Make Transformer Engine report the backend that it chooses, before it calls a kernel that may crash."""
    utils: Any = import_module(backends.UTILS)
    get_attention_backend = utils.get_attention_backend

    def select_and_report(*args: object, **kwargs: object) -> object:
        selection = get_attention_backend(*args, **kwargs)
        use_flash, flash_version, use_fused, _, use_unfused = selection[:5]
        report(selected=backends.name_of(use_flash, flash_version, use_fused, use_unfused))
        return selection

    utils.get_attention_backend = select_and_report


def find_wrong_numbers(geometry: Geometry, device: str) -> str | None:
    """Run the kernel on random inputs, and describe its first wrong result. Return None if all results are right."""
    torch.manual_seed(0)
    dtype = getattr(torch, geometry.dtype)
    tokens = sum(_SEQUENCE_LENGTHS)
    query = torch.randn(tokens, geometry.heads, geometry.key_size).to(dtype)
    key = torch.randn(tokens, geometry.kv_heads, geometry.key_size).to(dtype)
    value = torch.randn(tokens, geometry.kv_heads, geometry.value_size).to(dtype)
    output_gradient = torch.randn(tokens, geometry.heads * geometry.value_size).to(dtype)

    # Both sides get the same rounded inputs. The kernel gets them on the device, and the reference in fp32 on the host.
    inputs = [query, key, value]
    actual = _forward_and_backward(
        partial(_kernel_attention, geometry), [tensor.to(device) for tensor in inputs], output_gradient.to(device)
    )
    expected = _forward_and_backward(
        partial(_reference_attention, geometry), [tensor.float() for tensor in inputs], output_gradient.float()
    )

    for name in actual:
        if not actual[name].isfinite().all():
            return f'its {name} is not finite'
        error = _largest_token_error(actual[name], expected[name])
        # The reference cannot repeat the kernel's random dropout, so with dropout only the check above applies.
        if error > _TOLERANCE and not geometry.dropout:
            return f'its {name} is {error:.0%} away from the fp32 result'
    return None


def _forward_and_backward(
    attention: Callable[..., Tensor], inputs: list[Tensor], output_gradient: Tensor
) -> dict[str, Tensor]:
    """Return the output and the three gradients by name, each as an fp32 host tensor with one row per token."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = attention(*leaves)
    query_gradient, key_gradient, value_gradient = torch.autograd.grad(output, leaves, output_gradient)
    results = {
        'output': output,
        'query gradient': query_gradient,
        'key gradient': key_gradient,
        'value gradient': value_gradient,
    }
    return {name: tensor.detach().to('cpu', torch.float32).flatten(1) for name, tensor in results.items()}


def _largest_token_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any token. An average would hide one wrong sequence among right ones."""
    expected_norms = expected.norm(dim=1)  # [tokens]
    error_norms = (actual - expected).norm(dim=1)
    # Adding the mean keeps a token whose expected values are near zero from getting a huge relative error.
    relative_errors = error_norms / (expected_norms + expected_norms.mean())
    return relative_errors.max().item()


def _kernel_attention(geometry: Geometry, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute causal attention through Transformer Engine: [tokens, heads, size] in, [tokens, heads * size] out."""
    from transformer_engine.pytorch import DotProductAttention

    layer = DotProductAttention(
        geometry.heads,
        (geometry.key_size, geometry.value_size),
        num_gqa_groups=geometry.kv_heads,
        attention_dropout=geometry.dropout,
        window_size=(geometry.window, 0),
    )
    if not geometry.packed:
        # All tokens form one sequence in a batch of one: [tokens, 1, heads, size].
        output = layer(query[:, None], key[:, None], value[:, None], attn_mask_type='causal')
        return output[:, 0]

    cu_seqlens = torch.tensor([0, *accumulate(_SEQUENCE_LENGTHS)], dtype=torch.int32, device=query.device)
    return layer(
        query,
        key,
        value,
        qkv_format='thd',
        attn_mask_type='padding_causal',
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        max_seqlen_q=max(_SEQUENCE_LENGTHS),
        max_seqlen_kv=max(_SEQUENCE_LENGTHS),
    )


def _reference_attention(geometry: Geometry, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute the same as `_kernel_attention` with the textbook formula."""
    visible = _visible_keys(geometry)

    # In grouped-query attention, several query heads share one key head and one value head.
    queries_per_key = geometry.heads // geometry.kv_heads
    key = key.repeat_interleave(queries_per_key, dim=1)
    value = value.repeat_interleave(queries_per_key, dim=1)

    scores = torch.einsum('qhd,khd->hqk', query, key) / geometry.key_size**0.5  # [heads, queries, keys]
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum('hqk,khd->qhd', weights, value).flatten(1)


def _visible_keys(geometry: Geometry) -> Tensor:
    """Return a [queries, keys] mask that is true where the query may attend to the key."""
    tokens = sum(_SEQUENCE_LENGTHS)
    lengths = _SEQUENCE_LENGTHS if geometry.packed else (tokens,)
    sequence_ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))  # [tokens]
    same_sequence = sequence_ids[:, None] == sequence_ids

    positions = torch.arange(tokens)
    distance = positions[:, None] - positions  # how far the key lies before the query
    visible = same_sequence & (distance >= 0)
    if geometry.window >= 0:
        visible &= distance <= geometry.window
    return visible


if __name__ == '__main__':
    main(json.loads(sys.argv[1]))
