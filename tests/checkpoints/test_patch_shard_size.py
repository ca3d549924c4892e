"""The saves during training respect --max_shard_size."""

from tests.harness.training import train, without


def test_shards_are_as_small_as_asked(sft, tmp_path):
    flags = {**sft, 'train_iters': 1, 'max_shard_size': '0.1MB'}
    unpatched = train(flags, tmp_path / 'unpatched', env=without('shard-size'))
    assert len(list(unpatched.checkpoint(1).glob('*.safetensors'))) == 1
    patched = train(flags, tmp_path / 'patched')
    assert len(list(patched.checkpoint(1).glob('*.safetensors'))) > 1
