"""A FlashAttention-3 interface over the real binary. Like upstream's, it registers its operator each time that it runs.

No package on PyPI has upstream's own file of that time. FLASH_ATTENTION names a checkout to take it from.
"""

from importlib import import_module

import torch

import_module('flash_attn_3._C')  # registers the native operators, and needs torch's libraries loaded
_NATIVE = torch.ops.flash_attn_3.fwd.default
_PARAMETERS = _NATIVE._schema.arguments
_SCHEMA = f'({", ".join(f"{each.type} {each.name}" for each in _PARAMETERS)}) -> (Tensor, Tensor, Tensor, Tensor)'
_SCHEMA = _SCHEMA.replace('Optional[', '').replace(']', '?')


def _run_the_kernel(*inputs):
    return _NATIVE(*inputs)


_flash_attn_forward = torch.library.custom_op(
    'flash_attn_3::_flash_attn_forward', _run_the_kernel, mutates_args=(), device_types='cuda', schema=_SCHEMA
)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False):
    inputs = {each.name: each.default_value for each in _PARAMETERS}
    inputs.update(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, is_causal=causal)
    inputs.update(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    return _flash_attn_forward(*inputs.values())[0]


def _not_tested(*args, **kwargs):
    raise NotImplementedError('Only the forward pass of packed input is called.')


# Transformer Engine and Megatron import these names too.
flash_attn_func = flash_attn_with_kvcache = _flash_attn_backward = _not_tested
