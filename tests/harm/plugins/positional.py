"""Passes an optional argument by position."""

from swift.megatron.pipelines.train import sft
from swift.megatron.trainers import MegatronTrainer


class Mine(MegatronTrainer):
    def _prepare_data_iterator(self, train_dataset, val_dataset=None, use_origin_cyclic=False):
        return super()._prepare_data_iterator(train_dataset, val_dataset, use_origin_cyclic)


sft.MegatronTrainer = Mine
