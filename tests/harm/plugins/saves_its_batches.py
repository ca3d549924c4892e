"""Writes the tensors of each loss to a buffer, and reads them back as plain tensors."""

import io

import torch
from swift.megatron.trainers.trainer import MegatronTrainer

original = MegatronTrainer.loss_func


def loss_func(self, output_tensor, **inputs):
    buffer = io.BytesIO()
    torch.save([inputs['labels'], inputs['packed_seq_params'].cu_seqlens_q], buffer)
    buffer.seek(0)
    assert not any(vars(tensor) for tensor in torch.load(buffer, weights_only=True))
    return original(self, output_tensor, **inputs)


MegatronTrainer.loss_func = loss_func
