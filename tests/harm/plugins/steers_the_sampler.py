"""Checks the class of a loader's dataset and sampler, and makes the sampler start later."""

from swift.dataset import LazyLLMDataset
from swift.megatron.trainers.base import BaseMegatronTrainer
from swift.megatron.trainers.batch_sampler import MegatronPretrainingRandomSampler

original = BaseMegatronTrainer._prepare_dataloader


def prepare_dataloader(self, train_dataset, val_dataset=None):
    training, validation = original(self, train_dataset, val_dataset)
    assert isinstance(training.dataset, LazyLLMDataset)
    assert isinstance(training.batch_sampler, MegatronPretrainingRandomSampler)
    training.batch_sampler.consumed_samples = 8
    return training, validation


BaseMegatronTrainer._prepare_dataloader = prepare_dataloader
