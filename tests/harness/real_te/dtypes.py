"""The extension's enum of data types."""

import enum

import torch

DType = enum.IntEnum(
    'DType', 'kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3'
)
_IN_TORCH = {DType.kFloat32: torch.float32, DType.kFloat16: torch.float16, DType.kBFloat16: torch.bfloat16}


def torch_dtype(kind, default):
    """Return torch's dtype for a value of DType, or the default for None."""
    return default if kind is None else _IN_TORCH[int(kind)]
