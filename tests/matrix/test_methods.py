"""Each training method learns what its definition says, in every layout."""

from functools import cache

import pytest

from tests.harness import long
from tests.harness.methods import LAYOUTS, METHODS, RERANKER_TOKENS, method_job, ranks_for
from tests.harness.reference import reference_history
from tests.harness.training import train

QUICK = {('rm', 'cp2'), ('infonce', 'dp2'), ('listwise_reranker', 'tp2-sp')}
CASES = [(name, layout) if (name, layout) in QUICK else long(name, layout) for name in METHODS for layout in LAYOUTS]


@pytest.fixture(scope='module')
def job(sft, tmp_path_factory):
    return cache(lambda name: method_job(name, sft, tmp_path_factory.mktemp('method')))


@pytest.mark.parametrize('name, layout', CASES)
def test_the_method_matches_its_definition(job, tmp_path, name, layout):
    flags = job(name)
    run = train({**flags, **LAYOUTS[layout]}, tmp_path, ranks=ranks_for(layout), env=RERANKER_TOKENS)
    # This method takes a mean within each micro-batch, and logs the mean over all tokens.
    per_batch = name == 'per-batch'
    expected = reference_history({**flags, **LAYOUTS['dp2']} if per_batch and layout == 'dp2' else flags)
    assert run.metric('grad_norm') == pytest.approx(expected['grad_norm'], rel=1e-4)
    if not per_batch:
        assert run.losses == pytest.approx(expected['loss'], rel=1e-4)
