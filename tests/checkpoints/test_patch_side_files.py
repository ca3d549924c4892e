"""A saved model has the base model's generation config, and a saved adapter names its base model."""

import json
import shutil

from tests.harness.auditing import flagged
from tests.harness.training import train, without

GENERATION = {'eos_token_id': [258, 256], 'do_sample': True, 'temperature': 0.6}


def base_of(adapter):
    return json.loads((adapter / 'adapter_config.json').read_text())['base_model_name_or_path']


def test_the_generation_config_and_the_base_model_are_saved(sft, tmp_path):
    base = shutil.copytree(sft['model'], tmp_path / 'base')
    (base / 'generation_config.json').write_text(json.dumps(GENERATION))
    flags = {**sft, 'model': base, 'tuner_type': 'lora', 'merge_lora': True, 'train_iters': 1}

    unpatched = train(flags, tmp_path / 'unpatched', env=without('side-files'))
    assert base_of(unpatched.checkpoint(1)) is None
    assert (unpatched.checkpoint('1-merged') / 'config.json').exists()
    assert not (unpatched.checkpoint('1-merged') / 'generation_config.json').exists()
    assert 'generation_config.json' in flagged(unpatched)['side-files']
    assert 'base_model_name_or_path' in flagged(unpatched)['side-files']

    patched = train(flags, tmp_path / 'patched')
    assert base_of(patched.checkpoint(1)) == str(base)
    assert json.loads((patched.checkpoint('1-merged') / 'generation_config.json').read_text()) == GENERATION
    assert 'side-files' not in flagged(patched)
