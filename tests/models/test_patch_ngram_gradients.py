"""ngram-gradients: under sequence parallelism, the n-gram layer of `qwen4_exp` has the gradients of transformers."""

import json
import re

import pytest

from tests.conformance import suite
from tests.harness.auditing import flagged
from tests.harness.training import without


def as_run_folder(folder, patches):
    """Record the compared job's flags and patches in its folder. The comparison deletes the job's own outputs."""
    flags = {**suite.PARALLEL, 'model': str(folder / 'model'), 'model_type': 'qwen4_exp'}
    (folder / 'args.json').write_text(json.dumps(flags))
    (folder / 'swift_guard.json').write_text(json.dumps({'patches': patches}))
    return folder


@pytest.mark.long
def test_the_gradients_under_sequence_parallelism(tmp_path):
    cells = {'parallel': suite.PARALLEL}
    unpatched = suite.compare('qwen4_exp', tmp_path / 'unpatched', cells, env=without('ngram-gradients'))['parallel']
    assert re.search(r'worst is \S+\.ple\.\S+, which differs by 100%', unpatched.text), unpatched.text
    assert 'ngram-gradients' in flagged(as_run_folder(tmp_path / 'unpatched', patches=[]))

    patched = suite.compare('qwen4_exp', tmp_path / 'patched', cells)['parallel']
    assert patched.status == suite.EQUAL, patched.text
    assert 'ngram-gradients' not in flagged(as_run_folder(tmp_path / 'patched', patches=['ngram-gradients']))
