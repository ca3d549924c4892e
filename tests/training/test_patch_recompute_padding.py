"""`--recompute_method block` does not change the gradient of a padded MoE job."""

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.routers import ONE_PLAIN_STEP, gradients
from tests.harness.tensors import worst_difference
from tests.harness.training import train, without

BLOCK = {'recompute_granularity': 'full', 'recompute_method': 'block', 'recompute_num_layers': 1}


@pytest.mark.parametrize(
    'family, changes', [('qwen3_moe', {}), long('qwen3_5_moe', {'mtp_num_layers': 1})], ids=['text', 'mtp']
)
def test_layers_that_are_not_recomputed_ignore_pad_tokens(sft, tiny, tmp_path, family, changes):
    flags = {**sft, **tiny(family), **ONE_PLAIN_STEP, **changes, 'padding_free': False, 'moe_aux_loss_coeff': 1}
    expected = gradients(flags, train({**flags, 'recompute_granularity': 'none'}, tmp_path / 'plain'))

    def error(name, env=None):
        run = train({**flags, **BLOCK}, tmp_path / name, env=env)
        return worst_difference(gradients(flags, run), expected)[0]

    assert error('unpatched', without('recompute-padding')) > 1e-2
    assert error('patched') < 1e-4
    assert 'recompute-padding' in flagged(tmp_path / 'unpatched')
    assert 'recompute-padding' not in flagged(tmp_path / 'patched')
