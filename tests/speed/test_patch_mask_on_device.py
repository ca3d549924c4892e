import pytest

from tests.harness import long
from tests.harness.probes import count_as_upstream
from tests.harness.training import train, without


def note_masks():
    """The largest tensor that leaves the loader, in dimensions, and each mask that reaches the model."""
    import torch
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    cyclic, dimensions, masks = Trainer.cyclic_iter, set(), []

    def watched(self, *args, **kwargs):
        self.unwrapped_models[0].register_forward_pre_hook(
            lambda model, args, inputs: masks.append(inputs['attention_mask'].tolist()), with_kwargs=True
        )
        for batch in cyclic(self, *args, **kwargs):
            dimensions.update(each.ndim for each in batch.values() if torch.is_tensor(each))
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
    stock = train(flags, tmp_path / 'stock', note_masks, ranks=ranks, env=without('mask-on-device'))
    patched = train(flags, tmp_path / 'patched', note_masks, ranks=ranks)
    assert patched.losses == stock.losses
    (usual, expected), (dimensions, masks) = stock.job.results[0], patched.job.results[0]
    assert (dimensions < usual == 4, masks == expected != []) == (True, True)


def read_the_mask_in_a_plugin():
    from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer

    prepare, shapes = Trainer._prepare_batch, []
    Trainer._prepare_batch = lambda self, data, stage: shapes.append(data['attention_mask'].ndim) or prepare(self, data)
    return lambda: shapes


@pytest.mark.long
def test_a_plugin_on_the_way_still_finds_it(sft, tmp_path):
    run = train({**sft, 'padding_free': False, 'train_iters': 1}, tmp_path, read_the_mask_in_a_plugin)
    assert run.job.succeeded().results[0] == [4, 4]
