"""PEFT finds the tensors of an adapter whose model has other names in its checkpoint than in transformers."""

import pytest

from tests.harness import architectures, config_models
from tests.harness.adapter_models import lora_job
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.saved_forms import evaluations, loss_in_transformers
from tests.harness.training import EXACT, as_unpatched, train, without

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
    assert 'adapter-names' in flagged(unpatched)
    assert 'adapter-names' not in flagged(patched)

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


def _save_internvl(folder):
    model = config_models.make_model('internvl', {'outer.image_token_id': 268})
    model.save_pretrained(folder)
    architectures._save_processor(model.config, folder)


def _not_loaded_by_peft(model_folder, adapter):
    """Return the names of the saved A matrices whose values PEFT's model does not have."""
    import peft
    import torch
    import transformers
    from safetensors.torch import load_file

    base = transformers.AutoModelForImageTextToText.from_pretrained(model_folder, dtype=torch.float32)
    loaded = list(peft.PeftModel.from_pretrained(base, adapter).parameters())
    saved = load_file(adapter / 'adapter_model.safetensors')
    matrices = {name: tensor.float() for name, tensor in saved.items() if '.lora_A.' in name}
    assert any('vision_tower' in name for name in matrices)
    return [name for name, matrix in matrices.items() if not any(torch.equal(matrix, weight) for weight in loaded)]


@pytest.mark.long
def test_the_lora_of_internvls_tower_and_projector(data, tmp_path):
    model = tmp_path / 'model'
    in_process(_save_internvl, model)
    flags = {**EXACT, 'model': model, 'model_type': 'internvl', 'template': 'internvl_hf', 'dataset': data['chat']}
    flags.update(train_iters=1, tuner_type='lora', merge_lora=False, freeze_vit=False, freeze_aligner=False)

    unpatched = train(flags, tmp_path / 'unpatched', env=without('adapter-names'))
    lost = in_process(_not_loaded_by_peft, model, unpatched.checkpoint(1))
    assert any('vision_tower' in name for name in lost)
    assert any('multi_modal_projector' in name for name in lost)

    patched = train(flags, tmp_path / 'patched')
    assert in_process(_not_loaded_by_peft, model, patched.checkpoint(1)) == []
    assert 'adapter-names' in flagged(unpatched)
    assert 'adapter-names' not in flagged(patched)
