"""The few parts of MindSpeed that Megatron needs to start on `transfer_to_npu`. The layers are the portable ones."""

import torch
from torch_npu.contrib import transfer_to_npu  # noqa: F401

_type = torch.Tensor.type
torch.Tensor.type = lambda self, *args: _type(self, *args) if args else _type(self).replace('npu', 'cuda')
torch.cuda.get_device_capability = lambda device=None: (8, 0)
torch.compile = lambda function=None, **options: function or (lambda function: function)


def repatch(args):
    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = lambda state, **options: torch.set_rng_state(state)
