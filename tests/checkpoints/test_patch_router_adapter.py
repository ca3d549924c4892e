"""An adapter with LoRA on a router that has a bias is saved, and loads again."""

import pytest

from tests.harness import latent_attention
from tests.harness.ranks import in_process
from tests.harness.reference import reference_history
from tests.harness.tensors import read_checkpoint
from tests.harness.training import train, without


@pytest.fixture(scope='module')
def flags(sft, tmp_path_factory):
    model = in_process(latent_attention.build, tmp_path_factory.mktemp('deepseek_v3'))
    lora = {'tuner_type': 'lora', 'target_modules': 'all-router', 'lora_dropout': 0, 'merge_lora': False}
    return {**sft, **model, **lora, 'train_iters': 1, 'lr': 1e-2}


def test_the_adapter_is_saved(flags, tmp_path):
    unpatched = train(flags, tmp_path / 'unpatched', env=without('router-adapter'))
    assert "'NoneType' object has no attribute 'dtype'" in unpatched.job.errors[0]

    adapter = read_checkpoint(train(flags, tmp_path / 'patched').checkpoint(1))
    assert sorted(adapter) == [f'model.layers.1.mlp.gate.lora_{matrix}.weight' for matrix in 'AB']


@pytest.mark.long
def test_two_pipeline_stages_save_and_load_it(flags, tmp_path):
    # The first stage has no router, and needs some layer to train.
    flags = {**flags, 'pipeline_model_parallel_size': 2, 'target_modules': ['all-router', 'linear_proj']}
    first = train(flags, tmp_path / 'first', ranks=2)
    flags['adapters'] = first.checkpoint(1)
    second = train(flags, tmp_path / 'second', ranks=2)
    assert second.losses != pytest.approx(first.losses, rel=1e-5)
    assert second.losses == pytest.approx(reference_history(flags)['loss'], rel=1e-5)
