"""Each architecture that shares prefixes still has the loss and the gradients of transformers."""

import pytest

from scripts import architectures as table
from tests.conformance import suite
from tests.harness import architectures, datasets
from tests.harness.training import SHARED

pytestmark = pytest.mark.long

EQUAL_WITHOUT_SHARING = [
    name for name, row in table.read_rows('architectures').items() if row.split(' | ')[1] == 'equal'
]
# Why the other architectures do not share.
REFUSED = {
    'gpt_oss': 'the batches are padded',
    'llama4': 'the batches are padded',
    'muse_glimmer': 'the batches are padded',
    'qwen4_exp': 'the batches are padded',
}


def rows_with_one_system_prompt():
    """Return rows that are so short that the check does not cut off their beginning."""
    rows = datasets.chat_rows(8)
    for row in rows:
        for message in row['messages']:
            message['content'] = message['content'][:8].strip()
        row['messages'].insert(0, {'role': 'system', 'content': 'Be brief.'})
    return rows


def fail_without_sharing():
    """Make a rank fail if its job has agreed to share prefixes, and a micro-batch then has none to share."""
    from swift_guard.common import prefixes

    map_tokens = prefixes.map_tokens

    def must_map(*args):
        token_map = map_tokens(*args)
        assert token_map is not None, 'A micro-batch has shared no prefix.'
        return token_map

    prefixes.map_tokens = must_map


def compare(model_type, flags, folder, **options):
    rows = rows_with_one_system_prompt()
    return suite.compare_one(model_type, flags, folder, rows=rows, env=SHARED, setup=fail_without_sharing, **options)


@pytest.mark.parametrize('model_type', EQUAL_WITHOUT_SHARING)
def test_an_architecture_shares_correctly_or_says_why_not(model_type, tmp_path):
    cell = compare(model_type, {}, tmp_path)
    assert cell.status == suite.EQUAL, cell.text
    refusals = [warning for warning in cell.job_warnings if warning.startswith('SWIFT_GUARD_SHARE_PREFIX')]
    if model_type in REFUSED:
        assert REFUSED[model_type] in refusals[0]
    else:
        assert not refusals
        assert 'Common prefixes are computed once' in (tmp_path / 'log').read_text()
        assert 'share no prefixes' not in (tmp_path / 'log').read_text()


def test_a_sliding_window(tmp_path):
    window = {'use_sliding_window': True, 'sliding_window': 4096, 'max_window_layers': 0}
    cell = compare('qwen2', {}, tmp_path, config_values={**architectures.QWEN2_7B, **window})
    assert cell.status == suite.EQUAL, cell.text
    assert 'Common prefixes are computed once' in (tmp_path / 'log').read_text()
