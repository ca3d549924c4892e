"""The gradient norm counts a replicated matrix only once."""

import pytest

from tests.harness import latent_attention
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.reference import reference_history
from tests.harness.training import has_fault, train, without
from tests.matrix.configurations import Configuration


def test_the_norm_counts_a_replicated_lora_matrix_once(bench):
    layout = Configuration(tuner='lora', tp=2, sp=True)
    unpatched = bench.faults(layout, without('replicated-grad-norm'))
    assert ('grad_norm' in unpatched) == has_fault('replicated-grad-norm')
    assert 'gradients' not in unpatched
    assert not bench.faults(layout)

    unpatched_folder = bench.folder(layout, without('replicated-grad-norm'))
    assert ('replicated-grad-norm' in flagged(unpatched_folder)) == has_fault('replicated-grad-norm')
    assert 'replicated-grad-norm' not in flagged(bench.folder(layout))


@pytest.mark.long
def test_the_norm_counts_the_down_projections_of_latent_attention_once(sft, tmp_path):
    one_rank = {**sft, **in_process(latent_attention.build, tmp_path / 'model'), 'train_iters': 1}
    expected = pytest.approx(reference_history(one_rank)['grad_norm'], rel=1e-4)
    flags = {**one_rank, **Configuration(tp=2, sp=True, ep=2).flags()}

    unpatched = train(flags, tmp_path / 'unpatched', ranks=2, env=without('replicated-grad-norm'))
    assert (unpatched.metric('grad_norm') != expected) == has_fault('replicated-grad-norm')
    assert ('replicated-grad-norm' in flagged(unpatched)) == has_fault('replicated-grad-norm')

    patched = train(flags, tmp_path / 'patched', ranks=2)
    assert patched.metric('grad_norm') == expected
    assert 'replicated-grad-norm' not in flagged(patched)
