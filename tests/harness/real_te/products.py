"""The extension's matrix products. They follow cuBLAS: `first` and `second` are column-major, so they swap sides."""

import torch

from tests.harness.real_te.dtypes import torch_dtype


def _product(first, transpose_first, second, transpose_second):
    if first.dtype != second.dtype:
        raise RuntimeError(f'cuBLAS has no product of {first.dtype} and {second.dtype}')
    right, left = first.flatten(0, -2).float(), second.flatten(0, -2).float()
    return (left.T if transpose_second else left) @ (right.T if transpose_first else right)


def _write(out, result, accumulate):
    result = result.view(out.shape)
    out.data.copy_(out + result if accumulate else result)


@torch.no_grad()
def generic_gemm(*arguments, alpha=1.0, **overlap):
    """Compute one matrix product, with its bias or the gradient of its bias."""
    *operands, out, quantizer, dtype, bias, _, gelu, _, backward, _, _, accumulate, _ = arguments
    if quantizer is not None or gelu:
        raise NotImplementedError('Quantised outputs and fused GELU are not faked.')
    first, _, second, transpose_second = operands
    result, bias_gradient = alpha * _product(*operands), None
    if bias is not None and backward:
        bias_gradient = second.flatten(0, -2).float().sum(0).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        shape = result.shape if transpose_second else (*second.shape[:-1], result.shape[-1])
        out = torch.empty(shape, dtype=torch_dtype(dtype, first.dtype))
    _write(out, result, accumulate)
    return out, bias_gradient, None, None


@torch.no_grad()
def te_general_grouped_gemm(firsts, transpose_first, seconds, transpose_second, outs, *arguments):
    """Compute one matrix product for each expert."""
    _, counts, biases, _, single_output, _, backward, _, _, accumulate, *_ = arguments
    if single_output:
        outs = outs[0].data.flatten(0, -2).split(list(counts))
    for first, second, out, bias in zip(firsts, seconds, outs, biases, strict=True):
        result = _product(first, transpose_first, second, transpose_second)
        if bias.numel() and backward:
            bias.copy_(second.float().sum(0))
        elif bias.numel():
            result += bias
        _write(out, result, accumulate)
    return biases
