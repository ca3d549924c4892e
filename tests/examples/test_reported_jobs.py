"""The jobs from the public reports, unchanged, through torchrun on the tiny Qwen3.5-MoE."""

import pytest

from tests.harness import ROOT, datasets
from tests.harness.nodes import Nodes
from tests.harness.ranks import CPU_ENV
from tests.harness.reference import reference_history
from tests.harness.training import EXACT, OFFLINE, argv, logged_steps


@pytest.mark.long
def test_flash_attention_report_on_2_nodes_of_8_ranks(tiny, tmp_path):
    model = tiny('qwen3_5_moe')
    # One row is split off for validation. With all rows alike, transformers can repeat the first step.
    dataset = datasets.write_jsonl(tmp_path / 'folder/train.jsonl', datasets.chat_rows(1) * 17)
    flags = {
        **OFFLINE,
        'model_type': model['model_type'],
        'template': model['template'],
        'torch_dtype': 'bfloat16',
        'output_dir': tmp_path / 'out',
        'add_version': False,
        'logging_steps': 1,
    }
    env = {**CPU_ENV, 'MODEL': model['model'], 'DATASET': dataset.parent}
    command = ['bash', ROOT / 'examples/qwen3_5_moe_2_nodes.sh', *argv(flags)]
    Nodes(command, nodes=2, env=env).wait(1800).succeeded()

    losses = [step['loss'] for step in logged_steps(tmp_path / 'out')]
    expected = reference_history({**EXACT, **model, 'dataset': dataset, 'train_iters': 1})['loss']
    assert len(losses) == 3
    assert losses[0] == pytest.approx(expected[0], rel=5e-3)
    assert (tmp_path / 'out/checkpoint-3/config.json').exists()
