"""A mean over each sample's tokens, with `loss_func` left as it is."""

import torch
from swift.megatron.trainers import MegatronTrainer


def forward_step(self, data_iterator, model):
    data = self.get_batch(data_iterator)
    data.pop('loss_scale', None)
    data.pop('channel', None)

    def loss(out):
        mask = data['labels'] != -100
        value = ((out * mask).sum(1) / mask.sum(1)).mean()
        return value, {'loss': torch.stack([value.detach(), torch.ones(())])}

    return model(**data), loss


MegatronTrainer.forward_step = forward_step
