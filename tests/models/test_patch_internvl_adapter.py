"""internvl-adapter: PEFT loads every tensor of a saved adapter of InternVL."""

from tests.harness import architectures, config_models
from tests.harness.ranks import in_process
from tests.harness.training import EXACT, train, without


def _save_model(folder):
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


def test_the_lora_of_the_tower_and_the_projector(data, tmp_path):
    model = tmp_path / 'model'
    in_process(_save_model, model)
    flags = {**EXACT, 'model': model, 'model_type': 'internvl', 'template': 'internvl_hf', 'dataset': data['chat']}
    flags.update(train_iters=1, tuner_type='lora', merge_lora=False, freeze_vit=False, freeze_aligner=False)

    unpatched = train(flags, tmp_path / 'unpatched', env=without('internvl-adapter'))
    lost = in_process(_not_loaded_by_peft, model, unpatched.checkpoint(1))
    assert any('vision_tower' in name for name in lost)
    assert any('multi_modal_projector' in name for name in lost)

    patched = train(flags, tmp_path / 'patched')
    assert in_process(_not_loaded_by_peft, model, patched.checkpoint(1)) == []
