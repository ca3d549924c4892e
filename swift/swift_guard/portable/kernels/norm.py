from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from swift_guard.portable.kernels.module import CheckpointCompatibleModule


class _RootMeanSquare(torch.autograd.Function):
    """For a CPU, where torch's is a chain of operators that each keep their input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vecdot(x, x)[..., None].div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, scale = ctx.saved_tensors
        weighed = (grad * x).reshape(-1, len(gain))
        along_x = (weighed @ gain).view_as(scale).mul_(scale.square()).div_(len(gain))
        return (grad * gain).addcmul_(x, along_x, value=-1).mul_(scale), scale.flatten() @ weighed, None


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered_gamma: bool) -> Tensor:
    """LayerNorm if there is a bias, else RMSNorm. Computed in fp32 and rounded once."""
    if bias is None and x.device.type == 'cuda' and x.dtype == weight.dtype and not zero_centered_gamma:
        return F.rms_norm(x, weight.shape, weight, eps)  # widens by itself
    gain = weight.float() + 1 if zero_centered_gamma else weight.float()
    if bias is not None:
        return F.layer_norm(x.float(), gain.shape, gain, bias.float(), eps).to(weight.dtype)
    if x.is_cpu:
        return _RootMeanSquare.apply(x.float(), gain, eps).to(weight.dtype)
    return F.rms_norm(x.float(), gain.shape, gain, eps).to(weight.dtype)


def norm_parameter(size: int, value: float, sequence_parallel: bool, **placement: Any) -> Parameter:
    parameter = Parameter(torch.full((size,), value, **placement))
    vars(parameter).update(sequence_parallel=sequence_parallel)
    return parameter


class _Norm(CheckpointCompatibleModule):
    has_bias: bool

    def __init__(
        self,
        normalized_shape: int = 0,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        hidden_size: int = 0,  # the older name
    ) -> None:
        super().__init__()
        hidden_size = normalized_shape or hidden_size
        self.eps = eps
        self.sequence_parallel = sequence_parallel
        self.zero_centered_gamma = zero_centered_gamma
        placement = {'dtype': params_dtype, 'device': device}
        self.weight = norm_parameter(hidden_size, 0.0 if zero_centered_gamma else 1.0, sequence_parallel, **placement)
        if self.has_bias:
            self.bias = norm_parameter(hidden_size, 0.0, sequence_parallel, **placement)

    def forward(self, x: Tensor) -> Tensor:
        return normalize(x, self.weight, self.bias if self.has_bias else None, self.eps, self.zero_centered_gamma)


class LayerNorm(_Norm):
    has_bias = True


class RMSNorm(_Norm):
    has_bias = False
