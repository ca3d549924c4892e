"""A flag that has no effect, and a listed name that matches nothing, each get one warning."""

import re

import pytest

from tests.harness.auditing import flagged
from tests.harness.checking import report
from tests.harness.training import train, without

WITHOUT_EFFECT = {
    'offload_model': True,
    'sequence_packing_scheduler': 'dp_balanced',
    'ref_model_sync_steps': 8,
    'teacher_model_revision': 'main',
    'attn_impl': 'sdpa',
    'desirable_weight': 2,
    'freeze_parameters': 'decoder',
    'moe_aux_loss_coeff': 0.1,
}


def warned_flags(text):
    return re.findall(r'--(\w+) has no effect here', text)


def test_ignored_flags_get_one_warning_each(dpo, tiny, tmp_path):
    flags = {**dpo, **WITHOUT_EFFECT, 'train_iters': 1, 'tuner_type': 'lora', 'merge_lora': False, 'lora_rank': 4}
    flags['ref_model'] = tiny('qwen3', 1)['model']
    expected = sorted([*WITHOUT_EFFECT, 'ref_model'])
    unpatched = train(flags, tmp_path / 'unpatched', env=without('ignored-flags'))
    assert warned_flags(unpatched.job.succeeded().output) == []
    assert warned_flags(train(flags, tmp_path / 'patched', ranks=2).job.succeeded().output) == expected
    assert warned_flags(' '.join(report('plan', flags)['warnings'])) == expected
    # The patch only warns, so both runs have the base model as their reference.
    assert '--ref_model' in flagged(unpatched)['ignored-flags']
    assert '--ref_model' in flagged(tmp_path / 'patched')['ignored-flags']


@pytest.mark.long
@pytest.mark.parametrize(
    'flags, unmatched',
    [
        ({'freeze_parameters': ['model.layers', 'output_layer']}, ['model.layers']),
        (
            {'tuner_type': 'lora', 'target_modules': ['q_proj', 'linear_fc1'], 'modules_to_save': 'lm_head'},
            ['lm_head', 'q_proj'],
        ),
    ],
    ids=['full', 'lora'],
)
def test_a_name_that_no_stage_has(sft, tmp_path, flags, unmatched):
    run = train({**sft, **flags, 'train_iters': 1, 'pipeline_model_parallel_size': 2}, tmp_path, ranks=2)
    assert re.findall(r'(\S+) matches nothing', run.job.succeeded().output) == unmatched
