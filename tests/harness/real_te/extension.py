"""Stands in for `transformer_engine_torch`, the compiled extension: its kernels in torch, and bare names."""

import enum

import torch

from tests.harness.fake_hopper import kernel
from tests.harness.real_te.dtypes import *  # noqa: F403
from tests.harness.real_te.multi_tensor import *  # noqa: F403
from tests.harness.real_te.norms import *  # noqa: F403
from tests.harness.real_te.products import *  # noqa: F403

NVTE_Fused_Attn_Backend = enum.IntEnum('NVTE_Fused_Attn_Backend', 'NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8')
NVTE_Fused_Attn_Backend.NVTE_F16_max512_seqlen = 0  # only older releases have it, and newer ones count the members


class _Namespace(type):
    """A class whose every attribute is a distinct integer, like a compiled enum."""

    def __getattr__(cls, name):
        if name.startswith('_'):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f'transformer_engine_torch.{cls.__name__} is not faked.')


def __getattr__(name):
    if name.startswith('__'):
        raise AttributeError(name)
    return globals().setdefault(name, _Namespace(name, (), {}))


def get_num_cublas_streams():
    return 1


def get_cublasLt_version():
    return 130000


def get_cudnn_version():
    return 91800


def get_fused_attn_backend(*args):
    backend = NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen
    return (backend, '') if len(args) == 1 else backend


def _tensors(args):
    return [arg for arg in args if isinstance(arg, torch.Tensor)]


def fused_attn_fwd(*args):
    cu_seqlens, _, q, k, v, *_ = _tensors(args)
    return [kernel.forward('fused', q, k, v, cu_seqlens), torch.zeros(len(q), q.shape[1], 1), torch.zeros(2).long()]


def fused_attn_bwd(*args):
    cu_seqlens, _, q, k, v, output, output_gradient, *_ = _tensors(args)
    return [*kernel.backward('fused', output_gradient.view_as(output), q, k, v, cu_seqlens), None, None]


def convert_thd_to_bshd(packed, cu_seqlens, batch, longest):
    lengths = cu_seqlens.diff()
    padded = packed.new_zeros(batch, longest, *packed.shape[1:])
    padded[torch.arange(longest) < lengths[:, None]] = packed[: cu_seqlens[-1]]
    return padded


def convert_bshd_to_thd(padded, cu_seqlens, tokens):
    packed = padded.new_zeros(tokens, *padded.shape[2:])
    packed[: cu_seqlens[-1]] = padded[torch.arange(padded.shape[1]) < cu_seqlens.diff()[:, None]]
    return packed
