"""An adapter with LoRA on a layer that has a bias loads in any layout, with or without the empty tensors."""

import pytest

from tests.harness.mlp_models import short_job
from tests.harness.ranks import in_process
from tests.harness.saved_forms import evaluations
from tests.harness.training import train, without

OFF = without('adapter-empty-bias')
NO_UPDATE = {'lr': 0, 'train_iters': 1}


@pytest.fixture(scope='module')
def flags(sft, tmp_path_factory):
    model = short_job('gpt_oss', sft, tmp_path_factory.mktemp('gpt_oss'))
    return {**model, 'tuner_type': 'lora', 'merge_lora': False, 'target_modules': 'linear_proj'}


@pytest.fixture(scope='module')
def trained(flags, tmp_path_factory):
    return train(flags, tmp_path_factory.mktemp('trained') / 'run')


def test_the_adapter_loads_under_tensor_parallelism(flags, trained, tmp_path):
    parallel = {'tensor_model_parallel_size': 2, 'sequence_parallel': True, 'expert_model_parallel_size': 2}
    flags = {**flags, **NO_UPDATE, **parallel, 'adapters': trained.checkpoint(2)}
    unpatched = train(flags, tmp_path / 'unpatched', ranks=2, env=OFF)
    assert 'Dimension out of range' in str(unpatched.job.errors)

    patched = train(flags, tmp_path / 'patched', ranks=2)
    assert evaluations(patched) == pytest.approx(evaluations(trained), rel=2e-5)


def save_again_with_peft(model_folder, adapter, folder):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    peft.PeftModel.from_pretrained(model, adapter).save_pretrained(folder, save_embedding_layers=False)


@pytest.mark.long
def test_an_adapter_from_peft_loads(flags, trained, tmp_path):
    adapter = tmp_path / 'adapter'
    in_process(save_again_with_peft, flags['model'], trained.checkpoint(2), adapter)
    flags = {**flags, **NO_UPDATE, 'adapters': adapter}
    assert 'o_proj.lora_A.bias' in train(flags, tmp_path / 'unpatched', env=OFF).job.errors[0]
    assert evaluations(train(flags, tmp_path / 'patched')) == pytest.approx(evaluations(trained), rel=2e-5)
