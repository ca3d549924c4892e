"""The model gets the same attention mask, although the data loader builds none."""

import pytest

from tests.harness import long
from tests.harness.probes import count_as_upstream
from tests.harness.training import train, without


def note_masks():
    """The rank's result is the most dimensions of a tensor from the loader, and each mask that reaches the model."""
    import torch
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    cyclic = Trainer.cyclic_iter
    dimensions = set()
    masks = []

    def watched(self, *args, **kwargs):
        self.unwrapped_models[0].register_forward_pre_hook(
            lambda model, args, inputs: masks.append(inputs['attention_mask'].tolist()), with_kwargs=True
        )
        for batch in cyclic(self, *args, **kwargs):
            dimensions.update(value.ndim for value in batch.values() if torch.is_tensor(value))
            yield batch

    count_as_upstream(__file__)
    Trainer.cyclic_iter = watched
    return lambda: (max(dimensions), masks)


@pytest.mark.parametrize(
    'job, changes, ranks',
    [
        ('sft', {}, 1),
        long('dpo', {'context_parallel_size': 2}, 2),
        long('vision_sft', {'dataloader_num_workers': 1}, 1),
        long('sft', {'streaming': True}, 2),
    ],
    ids=str,
)
def test_the_model_gets_the_same_mask_and_the_loader_builds_none(request, tmp_path, job, changes, ranks):
    flags = {**request.getfixturevalue(job), 'padding_free': False, 'train_iters': 2, **changes}
    unpatched = train(flags, tmp_path / 'unpatched', note_masks, ranks=ranks, env=without('mask-on-device'))
    patched = train(flags, tmp_path / 'patched', note_masks, ranks=ranks)
    assert patched.losses == unpatched.losses
    unpatched_dimensions, expected_masks = unpatched.job.results[0]
    dimensions, masks = patched.job.results[0]
    assert unpatched_dimensions == 4
    assert dimensions < 4
    assert expected_masks != []
    assert masks == expected_masks


def read_the_mask_in_a_plugin():
    """The rank's result is the dimensions of each mask that a plugin finds in a batch on the host."""
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    prepare = Trainer._prepare_batch
    dimensions = []

    def read_and_prepare(self, data, stage):
        dimensions.append(data['attention_mask'].ndim)
        return prepare(self, data)

    Trainer._prepare_batch = read_and_prepare
    return lambda: dimensions


@pytest.mark.long
def test_a_plugin_that_reads_the_mask_on_the_host_still_finds_it(sft, tmp_path):
    run = train({**sft, 'padding_free': False, 'train_iters': 1}, tmp_path, read_the_mask_in_a_plugin)
    assert run.job.succeeded().results[0] == [4, 4]
