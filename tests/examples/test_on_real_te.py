"""The two Qwen3.5 jobs through Transformer Engine's own Python, with their own parallel sizes and a tiny model."""

import pytest

from tests.harness import datasets
from tests.harness.examples import COMPARABLE, assert_equals_one_rank, flags_of
from tests.harness.real_te import NEW_TE, OLD_TE
from tests.harness.training import BF16

pytestmark = pytest.mark.long
# Script -> its nodes, the ranks of each, its rows, and what a tiny model changes. In Triton's interpreter the
# fused permutation takes a second for each token, so only the contract tests run it.
JOBS = {
    'qwen3_5_moe_2_nodes.sh': (2, 8, 4, {'global_batch_size': 4}),
    'qwen3_5_moe_4_nodes.sh': (
        4,
        2,
        8,
        {
            'global_batch_size': 8,
            'micro_batch_size': 2,
            'decoder_first_pipeline_num_layers': 3,
            'moe_permute_fusion': False,
        },
    ),
}


@pytest.fixture(params=JOBS)
def job(request, tiny, tmp_path):
    nodes, ranks, rows, changes = JOBS[request.param]
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', datasets.chat_rows(rows))
    flags = {**flags_of(request.param, tiny('qwen3_5_moe'), dataset), **changes}
    return {**flags, 'split_dataset_ratio': 0, 'num_train_epochs': 2}, {'nodes': nodes, 'ranks': ranks, 'timeout': 1200}


def test_the_example_trains_in_bf16(job, backend, tmp_path):
    flags, layout = job
    run = backend(OLD_TE).train({**flags, **BF16, 'lr': 3e-3, 'lr_warmup_fraction': None}, tmp_path / 'out', **layout)
    assert run.losses[1] < run.losses[0] - 0.1  # the example's own rate would not move a bf16 weight
    assert (run.checkpoint(2) / 'config.json').exists()


def test_in_fp32_the_example_equals_one_rank(job, backend, tmp_path):
    flags, layout = job
    flags = {**flags, **COMPARABLE}
    run = backend(NEW_TE).train(flags, tmp_path / 'out', **layout)
    assert_equals_one_rank(run, flags, tmp_path / 'one')
