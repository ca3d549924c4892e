"""The extension's norms. RMSNorm is LayerNorm without the mean and the bias."""

import torch

from tests.harness.real_te.dtypes import torch_dtype


def _gain(weight, zero_centered):
    return weight.float() + bool(zero_centered)


def _forward(centered, weight, eps, zero_centered):
    scale = (centered.square().mean(-1, keepdim=True) + eps).rsqrt()
    return centered * scale * _gain(weight, zero_centered), scale.flatten()


def _backward(gradient, centered, scale, weight, zero_centered):
    """Return the gradients of the centered input and of the weight."""
    scale, gradient = scale.view(*centered.shape[:-1], 1), gradient.float().view(centered.shape)
    unit, weighed = centered * scale, gradient * _gain(weight, zero_centered)
    along_unit = unit * (weighed * unit).mean(-1, keepdim=True)
    return (weighed - along_unit) * scale, (gradient * unit).flatten(0, -2).sum(0).to(weight.dtype)


@torch.no_grad()
def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, margin, zero_centered):
    output, scale = _forward(x.float(), weight, eps, zero_centered)
    return output.to(torch_dtype(dtype, x.dtype)), None, scale


@torch.no_grad()
def rmsnorm_bwd(gradient, x, scale, weight, margin, zero_centered):
    of_x, of_weight = _backward(gradient, x.float(), scale, weight, zero_centered)
    return of_x.to(x.dtype), of_weight


@torch.no_grad()
def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, margin, zero_centered):
    mean = x.float().mean(-1, keepdim=True)
    output, scale = _forward(x.float() - mean, weight, eps, zero_centered)
    return (output + bias).to(torch_dtype(dtype, x.dtype)), mean.flatten(), scale


@torch.no_grad()
def layernorm_bwd(gradient, x, mean, scale, weight, margin, zero_centered):
    of_centered, of_weight = _backward(gradient, x.float() - mean.view(*x.shape[:-1], 1), scale, weight, zero_centered)
    of_bias = gradient.float().flatten(0, -2).sum(0).to(weight.dtype)
    return (of_centered - of_centered.mean(-1, keepdim=True)).to(x.dtype), of_weight, of_bias
