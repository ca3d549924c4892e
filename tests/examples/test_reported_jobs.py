"""The three jobs from the public reports, as the scripts in examples/ run them, on tiny models.

`make test` runs each script's flags on 4 forked ranks. The long tests run the scripts themselves, through torchrun.
"""

import math

import pytest

from tests.harness import ROOT, datasets
from tests.harness.examples import flags_of
from tests.harness.fake_npu import ascend_path
from tests.harness.nodes import Nodes
from tests.harness.preparing import caches
from tests.harness.ranks import CPU_ENV
from tests.harness.reference import reference_history
from tests.harness.training import BF16, EXACT, OFFLINE, argv, logged_steps, train

# The scripts' own learning rate would not move a bf16 weight in three steps.
LARGE_LR = 3e-3
# The script gives the first stage 24 of 40 layers. The tiny model has 4 layers.
UNEVEN_STAGES = {'decoder_first_pipeline_num_layers': 3}


def first_loss_in_transformers(model, dataset):
    return reference_history({**EXACT, **model, 'dataset': dataset, 'train_iters': 1})['loss'][0]


def test_flash_attention_report_on_2_nodes_of_2_ranks(tiny, tmp_path):
    model = tiny('qwen3_5_moe')
    # One row is split off for validation. With all rows alike, transformers can repeat the first step.
    dataset = datasets.write_jsonl(tmp_path / 'folder/train.jsonl', datasets.chat_rows(1) * 5)
    smaller = {'tensor_model_parallel_size': 2, 'expert_model_parallel_size': 2, 'global_batch_size': 4}
    flags = {**flags_of('qwen3_5_moe_2_nodes.sh', model, dataset.parent), **BF16, **smaller}
    run = train(flags, tmp_path / 'out', nodes=2, ranks=2, env=caches(tmp_path))
    assert len(run.losses) == 3
    assert run.losses[0] == pytest.approx(first_loss_in_transformers(model, dataset), rel=5e-3)
    assert (run.checkpoint(3) / 'config.json').exists()


def test_dataset_report_on_4_nodes_of_1_rank(tiny, tmp_path):
    dataset = datasets.write_jsonl(tmp_path / 'example-data.jsonl', datasets.chat_rows(9))
    smaller = {**UNEVEN_STAGES, 'expert_model_parallel_size': 2, 'global_batch_size': 8}
    flags = {**flags_of('qwen3_5_moe_4_nodes.sh', tiny('qwen3_5_moe'), dataset), **BF16, **smaller, 'lr': LARGE_LR}
    run = train(flags, tmp_path / 'out', nodes=4, env=caches(tmp_path))  # all nodes share one cache, as in the report
    assert len(run.losses) == 3
    assert run.losses[-1] < run.losses[0] - 0.1
    assert (run.checkpoint(3) / 'config.json').exists()


def test_npu_dpo_report_on_4_simulated_npus(tiny, tmp_path):
    dataset = datasets.write_jsonl(tmp_path / 'pairs.jsonl', datasets.preference_rows(3))
    flags = {**flags_of('qwen3_8b_dpo_8_npus.sh', tiny('qwen3'), dataset), **BF16, 'global_batch_size': 1}
    run = train(flags, tmp_path / 'out', ranks=4, env=caches(tmp_path), import_path=ascend_path())
    assert len(run.losses) == 2
    assert run.losses[0] == pytest.approx(math.log(2), abs=1e-6)  # the policy starts equal to the reference
    assert run.record['device'] == 'npu'
    assert (run.checkpoint(2) / 'config.json').exists()


def run_example(script, model, dataset, folder, *, nodes, ranks, **changes):
    """Run the script and return its losses. The added flags only name the model, stay offline and log each step."""
    flags = {**OFFLINE, **model, 'model': None, 'torch_dtype': 'bfloat16', 'logging_steps': 1, **changes}
    command = ['bash', ROOT / 'examples' / script, *argv({**flags, 'output_dir': folder / 'out', 'add_version': False})]
    env = {**CPU_ENV, **caches(folder), 'MODEL': model['model'], 'DATASET': dataset}
    Nodes(command, nodes=nodes, ranks=ranks, env=env).wait(1800).succeeded()
    losses = [step['loss'] for step in logged_steps(folder / 'out')]
    assert (folder / f'out/checkpoint-{len(losses)}/config.json').exists()
    return losses


@pytest.mark.long
def test_flash_attention_report_on_2_nodes_of_8_ranks(tiny, tmp_path):
    model = tiny('qwen3_5_moe')
    dataset = datasets.write_jsonl(tmp_path / 'folder/train.jsonl', datasets.chat_rows(1) * 17)
    # With the script's 8 workers per data loader, training and evaluation would start 256, and exhaust 24 GiB.
    options = {'nodes': 2, 'ranks': 8, 'dataloader_num_workers': 1}
    losses = run_example('qwen3_5_moe_2_nodes.sh', model, dataset.parent, tmp_path, **options)
    assert len(losses) == 3
    assert losses[0] == pytest.approx(first_loss_in_transformers(model, dataset), rel=5e-3)


@pytest.mark.long
def test_dataset_report_on_4_nodes_of_2_ranks(tiny, tmp_path):
    dataset = datasets.write_jsonl(tmp_path / 'example-data.jsonl', datasets.chat_rows(130))
    options = {'nodes': 4, 'ranks': 2, 'lr': LARGE_LR, **UNEVEN_STAGES}
    losses = run_example('qwen3_5_moe_4_nodes.sh', tiny('qwen3_5_moe'), dataset, tmp_path, **options)
    assert len(losses) == 3
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.long
def test_npu_dpo_report_on_8_ranks(tiny, data, tmp_path):
    losses = run_example('qwen3_8b_dpo_8_npus.sh', tiny('qwen3'), data['preferences'], tmp_path, nodes=1, ranks=8)
    assert len(losses) == 2
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
