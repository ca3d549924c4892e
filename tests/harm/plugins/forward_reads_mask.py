"""Reads the batch's attention mask before upstream does."""

from swift.megatron.trainers import MegatronTrainer

original = MegatronTrainer.forward_step


def forward_step(self, data_iterator, model):
    batch = next(data_iterator)
    self.longest = batch['attention_mask'].shape[-1]
    return original(self, iter([batch]), model)


MegatronTrainer.forward_step = forward_step
