"""Each architecture has the loss, the gradients and the saved files of transformers, or its job warns."""

import pytest

from scripts import architectures as table
from tests.conformance import suite

# Together, these cover each column of the table, experts, latent attention and images.
SAMPLE = [
    ('qwen2', 'LoRA, padded'),
    ('ernie4_5_moe', 'Full'),
    ('deepseek_v2', 'LoRA, parallel'),
    ('qwen3_vl', 'Full, padded, parallel'),
]
DOCUMENTED = table.read_rows('architectures')


@pytest.mark.parametrize('model_type, column', SAMPLE)
def test_a_sample_equals_transformers(model_type, column, tmp_path):
    cell = suite.compare(model_type, tmp_path, {column: suite.CELLS[column]})[column]
    assert cell.status == suite.EQUAL, cell.text
    assert cell.findings.compared_weights > 20


@pytest.mark.long
@pytest.mark.parametrize('model_type', DOCUMENTED)
def test_each_architecture_has_its_documented_result(model_type, tmp_path):
    cells = suite.compare(model_type, tmp_path)
    statuses = [cell.status for cell in cells.values()]
    assert statuses == DOCUMENTED[model_type].split(' | ')[1:-1], [cell.text for cell in cells.values()]


def test_no_documented_result_differs_in_silence():
    rows = [*DOCUMENTED.values(), *table.read_rows('config-keys').values()]
    assert len(DOCUMENTED) >= table.MIN_COMPARED
    assert [row for row in rows if suite.DIFFERS in row] == []
