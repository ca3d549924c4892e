from tests.harness.training import train, without


def test_ignored_flags_get_a_warning(dpo, tiny, tmp_path):
    flags = {**dpo, 'train_iters': 1, 'offload_model': True, 'offload_optimizer': True}
    flags.update(tuner_type='lora', merge_lora=False, ref_model=tiny('qwen3', 1)['model'])
    warnings = ('--offload_model has no effect', '--offload_optimizer has no effect', 'the reference is the base model')
    stock = train(flags, tmp_path / 'stock', env=without('ignored-flags')).job.succeeded().output
    assert [stock.count(warning) for warning in warnings] == [0, 0, 0]
    patched = train(flags, tmp_path / 'patched', ranks=2).job.succeeded().output
    assert [patched.count(warning) for warning in warnings] == [1, 1, 1]
