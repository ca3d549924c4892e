"""LoRA layers that are built as on an old MindSpeed can be saved under tensor parallelism."""

from tests.harness.training import resume_flags, train, without


def build_adapters_as_on_an_old_npu():
    from mcore_bridge.tuners import lora

    lora._use_legacy_npu_local_linear = lambda: True


def test_plain_adapter_layers_are_saved_once(resumable, tmp_path):
    flags = {**resumable, 'tuner_type': 'lora', 'tensor_model_parallel_size': 2, 'train_iters': 3, 'lora_dropout': 0}
    unpatched = train(
        flags, tmp_path / 'unpatched', build_adapters_as_on_an_old_npu, ranks=2, env=without('lora-replicas')
    )
    assert 'Invalid access pattern for ShardedTensor' in unpatched.job.errors[0]
    run = train(flags, tmp_path / 'patched', build_adapters_as_on_an_old_npu, ranks=2)
    resumed = train(resume_flags(flags, run.checkpoint(2)), tmp_path / 'on', build_adapters_as_on_an_old_npu, ranks=2)
    assert resumed.losses == run.losses[2:]
