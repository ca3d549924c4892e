"""ngram-gradients: under sequence parallelism, the n-gram layer of `qwen4_exp` has the gradients of transformers."""

import re

import pytest

from tests.conformance import suite
from tests.harness.training import without


@pytest.mark.long
def test_the_gradients_under_sequence_parallelism(tmp_path):
    cells = {'parallel': suite.PARALLEL}
    unpatched = suite.compare('qwen4_exp', tmp_path / 'unpatched', cells, env=without('ngram-gradients'))['parallel']
    assert re.search(r'worst is \S+\.ple\.\S+, which differs by 100%', unpatched.text), unpatched.text

    patched = suite.compare('qwen4_exp', tmp_path / 'patched', cells)['parallel']
    assert patched.status == suite.EQUAL, patched.text
