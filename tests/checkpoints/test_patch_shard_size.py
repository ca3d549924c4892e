from tests.harness.training import train, without


def test_shards_are_as_small_as_asked(sft, tmp_path):
    flags = {**sft, 'train_iters': 1, 'max_shard_size': '0.1MB'}
    stock, patched = (train(flags, tmp_path / str(bool(env)), env=env) for env in (without('shard-size'), None))
    assert [len(list(run.checkpoint(1).glob('*.safetensors'))) > 1 for run in (stock, patched)] == [False, True]
