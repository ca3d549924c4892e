"""The Ascend example on a MindSpeed checkout and simulated NPUs.

make test-long TESTS=tests/examples/test_on_mindspeed.py MINDSPEED=path/to/MindSpeed
"""

import math
import os
from pathlib import Path

import pytest

from tests.harness import datasets
from tests.harness.examples import COMPARABLE, assert_equals_one_rank, flags_of
from tests.harness.fake_npu import ascend_path
from tests.harness.layer_work import layer_work, record_layer_work
from tests.harness.training import BF16, SHARED, resume_flags, train

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not os.environ.get('MINDSPEED'),
        reason="This test needs a checkout of MindSpeed's branch for the installed megatron-core. "
        'Run: make test-long MINDSPEED=path/to/MindSpeed',
    ),
]
FAMILIES = {'dense': {}, 'moe': {'expert_model_parallel_size': 2}}
# The only modules that all-linear finds among MindSpeed's layers.
LORA_TARGETS = {'dense': ['linear_qkv', 'linear_fc1'], 'moe': ['linear_qkv', 'linear_fc1', 'linear_fc2']}


@pytest.fixture(scope='module')
def on_mindspeed(tmp_path_factory):
    """Return the options of `train` for four simulated NPUs with the MindSpeed checkout."""
    checkout = Path(os.environ['MINDSPEED']).resolve()
    assert (checkout / 'mindspeed/megatron_adaptor.py').is_file(), f'MINDSPEED={checkout} is not a MindSpeed checkout.'
    # Write the record that `pip install -e` would leave. mcore-bridge reads it to choose its LoRA layers.
    record = tmp_path_factory.mktemp('installed') / 'mindspeed-0.16.0.dist-info'
    record.mkdir()
    (record / 'METADATA').write_text('Metadata-Version: 2.1\nName: mindspeed\nVersion: 0.16.0\n')
    return {'import_path': (*ascend_path(checkout), record.parent), 'ranks': 4, 'timeout': 1200}


@pytest.fixture
def example(tiny, tmp_path):
    """Return a function that gives the example's flags for two steps of 4 pairs, and one pair to evaluate.

    The job is so small because the simulated device takes a millisecond for each operation.
    """
    rows = datasets.write_jsonl(tmp_path / 'rows.jsonl', datasets.preference_rows(9))

    def flags(family):
        model = tiny('qwen3_moe' if family == 'moe' else 'qwen3')
        return {**flags_of('qwen3_8b_dpo_8_npus.sh', model, rows), **FAMILIES[family], 'global_batch_size': 4}

    return flags


@pytest.mark.parametrize('tuner', ['full', 'lora'])
@pytest.mark.parametrize('family', FAMILIES)
def test_the_example_trains(example, on_mindspeed, tmp_path, family, tuner):
    run = train({**example(family), **BF16, 'tuner_type': tuner}, tmp_path, **on_mindspeed)
    assert run.losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert all(0 < norm < math.inf for norm in run.metric('grad_norm'))
    assert list(run.checkpoint(2).glob('*.safetensors'))
    assert run.record['device'] == 'npu'
    assert run.record['kernels'] == 'native'
    assert run.record['versions']['mindspeed'].startswith('0.')


@pytest.mark.parametrize('tuner', ['full', 'lora'])
@pytest.mark.parametrize('family', FAMILIES)
def test_in_fp32_the_example_equals_one_rank(example, on_mindspeed, bench, tmp_path, family, tuner):
    flags = {**example(family), **COMPARABLE, 'tuner_type': tuner, 'split_dataset_ratio': 0}
    if tuner == 'lora':  # a new adapter is drawn differently in each layout
        flags.update(adapters=bench.job_flags(family, 'dpo', 'lora')['adapters'], lora_dropout=0, merge_lora=False)
    ranks = 8 if (family, tuner) == ('dense', 'full') else 4  # the example itself has 8 ranks
    run = train(flags, tmp_path / 'npus', **{**on_mindspeed, 'ranks': ranks})
    assert ('all-linear gives no LoRA to' in run.job.output) == (tuner == 'lora')
    assert_equals_one_rank(run, flags, tmp_path / 'one', target_modules=LORA_TARGETS[family])


@pytest.mark.parametrize('family, tuner', [('dense', 'full'), ('moe', 'lora')])
def test_the_example_gives_the_same_results_with_less_work(example, on_mindspeed, tmp_path, family, tuner):
    flags = {**example(family), **COMPARABLE, 'tuner_type': tuner, 'split_dataset_ratio': 0, 'global_batch_size': 4}
    env = {**SHARED, 'SWIFT_GUARD_KEEP_ACTIVATIONS': '1GiB'}
    plain = train(flags, tmp_path / 'plain', record_layer_work, **on_mindspeed)
    fast = train(flags, tmp_path / 'fast', record_layer_work, env=env, **on_mindspeed)
    assert fast.losses == pytest.approx(plain.losses, rel=1e-4)
    assert fast.metric('grad_norm') == pytest.approx(plain.metric('grad_norm'), rel=1e-4)
    assert 'Common prefixes are computed once' in fast.job.output
    assert layer_work(fast.output_dir) < 0.7 * layer_work(plain.output_dir)


def test_a_resume_is_exact(example, on_mindspeed, tmp_path):
    flags = {**example('dense'), **BF16, 'lr': 1e-3, 'split_dataset_ratio': 0, 'global_batch_size': 3}
    flags.update(save_steps=1, save_total_limit=None)
    uninterrupted = train(flags, tmp_path / 'uninterrupted', **on_mindspeed)
    resumed = train(resume_flags(flags, uninterrupted.checkpoint(1)), tmp_path / 'resumed', **on_mindspeed)
    assert resumed.losses == uninterrupted.losses[1:]
