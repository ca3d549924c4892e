"""The jobs from the public reports, through torchrun on tiny models."""

import math

import pytest

from tests.harness import ROOT, datasets
from tests.harness.nodes import Nodes
from tests.harness.preparing import caches
from tests.harness.ranks import CPU_ENV
from tests.harness.reference import reference_history
from tests.harness.training import EXACT, OFFLINE, argv, logged_steps

pytestmark = pytest.mark.long


def run_example(script, model, dataset, folder, *, nodes, ranks, **changes):
    """Returns the losses. The flags added here only name the model, keep it offline and log each step."""
    flags = {**OFFLINE, **model, 'model': None, 'torch_dtype': 'bfloat16', 'logging_steps': 1, **changes}
    command = ['bash', ROOT / 'examples' / script, *argv({**flags, 'output_dir': folder / 'out', 'add_version': False})]
    env = {**CPU_ENV, **caches(folder), 'MODEL': model['model'], 'DATASET': dataset}
    Nodes(command, nodes=nodes, ranks=ranks, env=env).wait(1800).succeeded()
    losses = [step['loss'] for step in logged_steps(folder / 'out')]
    assert (folder / f'out/checkpoint-{len(losses)}/config.json').exists()
    return losses


def test_flash_attention_report_on_2_nodes_of_8_ranks(tiny, tmp_path):
    model = tiny('qwen3_5_moe')
    # One row is split off for validation. With all rows alike, transformers can repeat the first step.
    dataset = datasets.write_jsonl(tmp_path / 'folder/train.jsonl', datasets.chat_rows(1) * 17)
    losses = run_example('qwen3_5_moe_2_nodes.sh', model, dataset.parent, tmp_path, nodes=2, ranks=8)
    expected = reference_history({**EXACT, **model, 'dataset': dataset, 'train_iters': 1})['loss']
    assert len(losses) == 3
    assert losses[0] == pytest.approx(expected[0], rel=5e-3)


def test_dataset_report_on_4_nodes_of_2_ranks(tiny, tmp_path):
    dataset = datasets.write_jsonl(tmp_path / 'example-data.jsonl', datasets.chat_rows(130))
    options = {'nodes': 4, 'ranks': 2, 'decoder_first_pipeline_num_layers': 3}  # of 4 layers, not 24 of 40
    losses = run_example('qwen3_5_moe_4_nodes.sh', tiny('qwen3_5_moe'), dataset, tmp_path, lr=3e-3, **options)
    assert len(losses) == 3
    assert losses[-1] < losses[0] - 0.1  # the example's own rate would not move a bf16 weight in three steps


def test_npu_dpo_report_on_8_ranks(tiny, data, tmp_path):
    losses = run_example('qwen3_8b_dpo_8_npus.sh', tiny('qwen3'), data['preferences'], tmp_path, nodes=1, ranks=8)
    assert len(losses) == 2
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
