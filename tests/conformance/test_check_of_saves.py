"""`rehearse` follows the job's own precision and checkpoint formats, and resumes over samples that fail to encode."""

import re

import pytest

from tests.conformance import suite
from tests.conformance.suite import LORA, compare_one
from tests.harness import datasets
from tests.harness.checking import details, report
from tests.harness.training import BF16, without

pytestmark = pytest.mark.long

FROM_MCORE = {'mcore_model': '/not/on/this/machine'}
ONLY_MCORE = {'save_safetensors': False}


@pytest.mark.parametrize(
    'patch, model_type, flags, pattern',
    [
        ('router-bias-precision', 'glm4_moe', BF16, r'in 16 bits, \S+e_score_correction_bias .*has changed by'),
        ('export-dtype', 'qwen2', ONLY_MCORE, r'--to_hf`, .* has changed by .* are in float16'),
        ('speech-weights', 'qwen3_omni_moe', FROM_MCORE, 'with --mcore_model, the model lacks .* speech'),
    ],
)
def test_the_fault_of_a_patch_that_is_off_is_named(patch, model_type, flags, pattern, tmp_path):
    if 'omni' in model_type:
        pytest.importorskip('qwen_omni_utils', reason='This model needs the audio packages. Run: make install AUDIO=1')
    rows = datasets.chat_rows(8)
    unpatched = compare_one(model_type, flags, tmp_path / 'off', rows=rows, env=without(patch))
    assert re.search(pattern, ' '.join(unpatched.findings.faults)), unpatched.text

    patched = compare_one(model_type, flags, tmp_path / 'on', rows=rows)
    assert patched.status == suite.EQUAL, patched.text


@pytest.mark.parametrize(
    'model_type, flags',
    [
        ('glm4_moe', {**BF16, **LORA, **FROM_MCORE, **ONLY_MCORE}),
        ('ernie4_5_moe', {'torch_dtype': 'float16', 'fp16': True}),
        ('qwen3_next', {**BF16, **FROM_MCORE}),
        ('qwen3_5_moe', {**BF16, **FROM_MCORE, **ONLY_MCORE, 'rlhf_type': 'dpo', 'save_missing_weights': True}),
    ],
)
def test_rounding_to_16_bits_raises_no_false_alarm(model_type, flags, tmp_path):
    rows = datasets.preference_rows(8) if 'rlhf_type' in flags else None
    cell = compare_one(model_type, flags, tmp_path, rows=rows)
    assert cell.status == suite.EQUAL, cell.text


def test_rehearse_names_the_faults_of_a_conversion_and_of_a_resume(resumable):
    # Many of the samples are longer than 70 tokens, and so fail to encode.
    flags = {**resumable, **FROM_MCORE, 'lazy_tokenize': True, 'max_length': 70}
    faults = details(report('rehearse', flags, env=without('resume-replacements', 'export-dtype')))
    assert 'Samples that fail to encode' in faults['resume']
    assert 'After `megatron export --to_mcore`' in faults['transformers']

    patched = report('rehearse', flags)
    assert {check['status'] for check in patched['checks']} == {'ok'}, str(patched)
