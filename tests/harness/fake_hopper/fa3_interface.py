"""Like FlashAttention-3's interface, this registers its operators each time that it runs."""

import flash_attn_3._C
import torch
from torch import Tensor

from tests.harness.fake_hopper import kernel

flash_attn_3._C.runs = getattr(flash_attn_3._C, 'runs', 0) + 1


@torch.library.custom_op('flash_attn_3::_flash_attn_forward', mutates_args=())
def _flash_attn_forward(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    return kernel.forward('flash_3', q, k, v, cu_seqlens_q)


@torch.library.custom_op('flash_attn_3::_flash_attn_backward', mutates_args=())
def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return kernel.backward('flash_3', dout, q, k, v, cu_seqlens_q)


# The operators are looked up at each call, as in the real file.
_attend = kernel.differentiable(lambda *x: _flash_attn_forward(*x), lambda *x: _flash_attn_backward(*x))


def flash_attn_func(q, k, v, **options):
    return _attend(q, k, v, None)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, *args, **options):
    return _attend(q, k, v, cu_seqlens_q)


def flash_attn_with_kvcache(*args, **options):
    raise NotImplementedError('Training does not use this.')
