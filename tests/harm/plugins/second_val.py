"""Builds a second validation iterator."""

from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map
from swift.megatron.trainers.base import BaseMegatronTrainer

original = BaseMegatronTrainer.train


def train(self, train_dataset, val_dataset):
    self.sets = train_dataset, val_dataset
    original(self, train_dataset, val_dataset)


BaseMegatronTrainer.train = train


class Mine(MegatronCallback):
    def on_train_begin(self):
        import torch

        train, val = self.trainer.sets
        self.probe = self.trainer._prepare_data_iterator(train, torch.utils.data.Subset(val, range(4)))[1]


megatron_callbacks_map['mine'] = Mine
