"""ngram-gradients: under sequence parallelism, the n-gram layer of `qwen4_exp` has the gradients of transformers."""

import re

import pytest

from tests.conformance import suite
from tests.harness.training import without
from tests.models.planned import flagged_before_training


@pytest.mark.long
def test_the_gradients_under_sequence_parallelism(tmp_path):
    cells = {'parallel': suite.PARALLEL}
    unpatched = suite.compare('qwen4_exp', tmp_path / 'unpatched', cells, env=without('ngram-gradients'))['parallel']
    assert re.search(r'worst is \S+\.ple\.\S+, which differs by 100%', unpatched.text), unpatched.text
    flags = {'model': tmp_path / 'unpatched/model', **suite.PARALLEL}
    assert 'ngram-gradients' in flagged_before_training(flags)
    assert 'ngram-gradients' not in flagged_before_training(flags, patches=['ngram-gradients'])

    patched = suite.compare('qwen4_exp', tmp_path / 'patched', cells)['parallel']
    assert patched.status == suite.EQUAL, patched.text
