"""Stands in for `transformer_engine_torch`, the compiled extension: a cuDNN attention kernel and bare names."""

import enum

import torch

from tests.harness.fake_hopper import kernel

DType = enum.IntEnum(
    'DType',
    'kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3',
)
NVTE_Fused_Attn_Backend = enum.IntEnum('NVTE_Fused_Attn_Backend', 'NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8')
NVTE_Fused_Attn_Backend.NVTE_F16_max512_seqlen = 0  # only older releases have it, and newer ones count the members


class _Namespace(type):
    """A class whose every attribute is a distinct integer, like a compiled enum."""

    def __getattr__(cls, name):
        if name.startswith('_'):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)


def __getattr__(name):
    if name.startswith('__'):
        raise AttributeError(name)
    return globals().setdefault(name, _Namespace(name, (), {}))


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
