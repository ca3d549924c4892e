"""padding-mask-split: a padded MoE job trains under context parallelism, with the losses of one rank."""

import pytest

from tests.harness.releases import needs_fault
from tests.harness.training import train, without

pytestmark = needs_fault('padding-mask-split')


@pytest.mark.parametrize('flag, value', [('mlp_padding_free', True), ('moe_aux_loss_coeff', 0.1)])
def test_a_padded_job_trains_under_context_parallelism(sft, tiny, tmp_path, flag, value):
    flags = {**sft, **tiny('qwen3_moe'), 'padding_free': False, 'train_iters': 2, flag: value}
    split = {**flags, 'context_parallel_size': 2}
    unpatched = train(split, tmp_path / 'unpatched', ranks=2, env=without('padding-mask-split'))
    assert 'match the s' in unpatched.job.errors[0]  # "the shape" or "the size"
    expected = train(flags, tmp_path / 'one-rank').losses
    assert train(split, tmp_path / 'patched', ranks=2).losses == pytest.approx(expected, rel=1e-4)
