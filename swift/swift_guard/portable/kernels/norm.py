"""Implement Transformer Engine's LayerNorm and RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from swift_guard.portable.kernels.module import CheckpointCompatibleModule


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered_gamma: bool) -> Tensor:
    """Apply LayerNorm to [..., hidden] if there is a bias, and RMSNorm otherwise. Compute in fp32, and round once.

    With `zero_centered_gamma`, `weight` holds the gain minus 1.
    """
    if bias is None and x.device.type == 'cuda' and x.dtype == weight.dtype and not zero_centered_gamma:
        return F.rms_norm(x, weight.shape, weight, eps)  # this kernel computes in fp32 by itself

    gain = weight.float()
    if zero_centered_gamma:
        gain = gain + 1

    if bias is not None:
        output = F.layer_norm(x.float(), gain.shape, gain, bias.float(), eps)
    elif x.is_cpu:
        output = _CpuRMSNorm.apply(x.float(), gain, eps)
    else:
        output = F.rms_norm(x.float(), gain.shape, gain, eps)
    return output.to(weight.dtype)


class _CpuRMSNorm(torch.autograd.Function):
    """An RMSNorm that saves only one full-size tensor for the backward pass.

    On a CPU, torch's own RMSNorm is a chain of operators, and each of them saves its input.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """Return `x * scale * gain`, where `scale = 1 / sqrt(mean(x * x) + eps)`."""
        scale = torch.linalg.vecdot(x, x)[..., None].div_(len(gain)).add_(eps).rsqrt_()  # [..., 1]
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        """Return the gradients of `x`, of `gain` and of `eps` (None)."""
        x, gain, scale = ctx.saved_tensors
        hidden_size = len(gain)
        grad_times_x = (grad * x).reshape(-1, hidden_size)  # [tokens, hidden]

        # `scale` depends on x too, which gives the second term of:
        #     x_grad = scale * (grad * gain - x * scale**2 * mean(grad * gain * x))
        correction = (grad_times_x @ gain).view_as(scale).mul_(scale.square()).div_(hidden_size)  # [..., 1]
        x_grad = (grad * gain).addcmul_(x, correction, value=-1).mul_(scale)  # [..., hidden]
        gain_grad = scale.flatten() @ grad_times_x  # [hidden]
        return x_grad, gain_grad, None


def norm_parameter(size: int, value: float, sequence_parallel: bool, **tensor_options: Any) -> Parameter:
    """Return a norm's weight or bias, filled with `value`."""
    parameter = Parameter(torch.full((size,), value, **tensor_options))
    # Megatron sums the gradient over the tensor-parallel ranks if this attribute is true.
    vars(parameter).update(sequence_parallel=sequence_parallel)
    return parameter


def initial_norm_weight(zero_centered_gamma: bool) -> float:
    """Return the value of a norm's weight that gives a gain of 1."""
    return 0.0 if zero_centered_gamma else 1.0


class _Norm(CheckpointCompatibleModule):
    """The common part of the two norm layers. `normalize` tells them apart by whether there is a bias."""

    has_bias: bool

    def __init__(
        self,
        normalized_shape: int = 0,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        hidden_size: int = 0,  # Transformer Engine's older name for `normalized_shape`
    ) -> None:
        super().__init__()
        size = normalized_shape or hidden_size
        self.eps = eps
        self.sequence_parallel = sequence_parallel
        self.zero_centered_gamma = zero_centered_gamma

        tensor_options = {'dtype': params_dtype, 'device': device}
        initial_weight = initial_norm_weight(zero_centered_gamma)
        self.weight = norm_parameter(size, initial_weight, sequence_parallel, **tensor_options)
        if self.has_bias:
            self.bias = norm_parameter(size, 0.0, sequence_parallel, **tensor_options)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.bias if self.has_bias else None
        return normalize(x, self.weight, bias, self.eps, self.zero_centered_gamma)


class LayerNorm(_Norm):
    """A layer that subtracts the mean, divides by the standard deviation, and applies a gain and a bias."""

    has_bias = True


class RMSNorm(_Norm):
    """A layer that divides by the root mean square, and applies a gain."""

    has_bias = False
