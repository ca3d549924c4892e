"""The names that Transformer Engine imports from FlashAttention-2."""

from functools import partial

from tests.harness.fake_hopper import kernel

_flash_attn_forward = _flash_attn_varlen_forward = partial(kernel.forward, 'flash_2')
_flash_attn_backward = _flash_attn_varlen_backward = partial(kernel.backward, 'flash_2')
_attend = kernel.differentiable(_flash_attn_forward, _flash_attn_backward)


def flash_attn_func(q, k, v, *args, **options):
    return _attend(q, k, v, None)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, *args, **options):
    return _attend(q, k, v, cu_seqlens_q)
