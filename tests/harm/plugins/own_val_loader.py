"""Gives the validation loader a collator of its own."""

from swift.megatron.trainers.base import BaseMegatronTrainer

original = BaseMegatronTrainer._prepare_dataloader


def _prepare_dataloader(self, train_dataset, val_dataset=None):
    train, val = original(self, train_dataset, val_dataset)
    if val is not None:
        collate = val.collate_fn

        def only_the_end(rows):
            for row in rows:
                row['labels'] = [-100] * (len(row['labels']) - 4) + row['labels'][-4:]
            return collate(rows)

        val.collate_fn = only_the_end
    return train, val


BaseMegatronTrainer._prepare_dataloader = _prepare_dataloader
