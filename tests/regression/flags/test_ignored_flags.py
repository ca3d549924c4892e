import re

from tests.harness.checking import report
from tests.harness.training import train, without

IDLE = {
    'offload_model': True,
    'sequence_packing_scheduler': 'dp_balanced',
    'ref_model_sync_steps': 8,
    'teacher_model_revision': 'main',
    'attn_impl': 'sdpa',
    'desirable_weight': 2,
    'freeze_parameters': 'decoder',
    'moe_aux_loss_coeff': 0.1,
}


def named(text):
    return re.findall(r'--(\w+) has no effect here', text)


def test_ignored_flags_get_one_warning_each(dpo, tiny, tmp_path):
    flags = {**dpo, **IDLE, 'train_iters': 1, 'tuner_type': 'lora', 'merge_lora': False, 'lora_rank': 4}
    flags['ref_model'] = tiny('qwen3', 1)['model']
    assert named(train(flags, tmp_path / 'stock', env=without('ignored-flags')).job.succeeded().output) == []
    assert named(train(flags, tmp_path / 'patched', ranks=2).job.succeeded().output) == sorted([*IDLE, 'ref_model'])
    assert named(' '.join(report('plan', flags)['warnings'])) == sorted([*IDLE, 'ref_model'])
