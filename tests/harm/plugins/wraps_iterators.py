"""Passes both data iterators through generators of its own, and drops the first training batch."""

from swift.megatron.trainers.base import BaseMegatronTrainer

original = BaseMegatronTrainer.setup_training


def setup_training(self, train_dataset, val_dataset):
    training, validation = original(self, train_dataset, val_dataset)
    next(training)
    return (batch for batch in training), (batch for batch in validation)


BaseMegatronTrainer.setup_training = setup_training
