"""An Omni model that is saved after --mcore_model keeps its speech generator."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness.auditing import flagged
from tests.harness.mlp_models import short_job
from tests.harness.training import train, without


@pytest.mark.long
def test_the_generator_is_saved_after_mcore_model(sft, tmp_path):
    pytest.importorskip('qwen_omni_utils', reason='This model needs the audio packages. Run: make install AUDIO=1')
    flags = {**short_job('qwen3_omni_moe', sft, tmp_path), 'train_iters': 1, 'val_dataset': None}
    # The bridge only copies the generator's tensors, so one tensor can stand for them.
    talker = np.arange(4, dtype=np.float32)
    base_file = flags['model'] / 'model.safetensors'
    save_file({**load_file(base_file), 'talker.codec_head.weight': talker}, base_file, metadata={'format': 'pt'})
    start = train({**flags, 'save_safetensors': False}, tmp_path / 'start').checkpoint(1)

    def saved_weights(name, env=None):
        run = train({**flags, 'mcore_model': start, 'finetune': True}, tmp_path / name, env=env)
        return load_file(run.checkpoint(1) / 'model.safetensors')

    assert 'talker.codec_head.weight' not in saved_weights('unpatched', without('speech-weights'))
    assert saved_weights('patched')['talker.codec_head.weight'].tolist() == talker.tolist()
    assert 'no tensor of the talker' in flagged(tmp_path / 'unpatched')['speech-weights']
    assert 'speech-weights' not in flagged(tmp_path / 'patched')
