"""PEFT finds the tensors of an adapter whose model has other names in its checkpoint than in transformers."""

import pytest

from tests.harness.adapter_models import lora_job
from tests.harness.saved_forms import evaluations, loss_in_transformers
from tests.harness.training import as_unpatched, train, without

WARNING = "PEFT will leave out the saved adapter's LoRA for "


def test_peft_applies_the_adapter(sft, tmp_path):
    flags = lora_job('qwen2_vl', sft, tmp_path)
    unpatched = train(flags, tmp_path / 'unpatched', env=without('adapter-names'))
    assert evaluations(unpatched) != [pytest.approx(loss_in_transformers(flags, unpatched.checkpoint(2)), rel=2e-5)]
    assert WARNING in unpatched.job.output  # from adapter-targets

    patched = train(flags, tmp_path / 'patched')
    assert evaluations(patched) == [pytest.approx(loss_in_transformers(flags, patched.checkpoint(2)), rel=2e-5)]
    assert 'PEFT will' not in patched.job.output
    assert 'PEFT may' not in patched.job.output

    reloading = {**flags, 'adapters': patched.checkpoint(2), 'lr': 0, 'train_iters': 1}
    reloaded = train(reloading, tmp_path / 'reloaded', env=as_unpatched())
    assert evaluations(reloaded) == pytest.approx(evaluations(patched), rel=2e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    'model_type, changes',
    [
        ('qwen2_5_vl', {'tie_word_embeddings': True, 'outer.tie_word_embeddings': True}),
        ('internvl', {'model_type': 'qwen2'}),
    ],
)
def test_peft_applies_the_biases_and_the_embedding(sft, tmp_path, model_type, changes):
    flags = {**lora_job(model_type, sft, tmp_path, changes), 'lora_bias': 'all', 'modules_to_save': ['word_embeddings']}
    run = train(flags, tmp_path / 'run')
    assert evaluations(run) == [pytest.approx(loss_in_transformers(flags, run.checkpoint(2)), rel=2e-5)]
