"""The Ascend example against a MindSpeed checkout, on the simulated device: make test-mindspeed MINDSPEED=path"""

import math
import os
from pathlib import Path

import pytest

from tests.harness.examples import COMPARABLE, assert_equals_one_rank, flags_of
from tests.harness.fake_npu import ascend_path
from tests.harness.training import BF16, resume_flags, train

pytestmark = pytest.mark.long
FAMILIES = {'dense': {}, 'moe': {'expert_model_parallel_size': 2}}


@pytest.fixture(scope='module')
def on_mindspeed():
    checkout = Path(os.environ.get('MINDSPEED', '')).resolve()
    assert (checkout / 'mindspeed/megatron_adaptor.py').is_file(), 'Set MINDSPEED to a checkout of MindSpeed.'
    return {'import_path': ascend_path(checkout), 'ranks': 4, 'timeout': 1200}


@pytest.fixture
def example(tiny, data):
    def flags(family):
        model = tiny('qwen3_moe' if family == 'moe' else 'qwen3')
        return {**flags_of('qwen3_8b_dpo_8_npus.sh', model, data['preferences']), **FAMILIES[family]}

    return flags


@pytest.mark.parametrize('tuner', ['full', 'lora'])
@pytest.mark.parametrize('family', FAMILIES)
def test_the_example_trains(example, on_mindspeed, tmp_path, family, tuner):
    run = train({**example(family), **BF16, 'tuner_type': tuner}, tmp_path, **on_mindspeed)
    assert run.losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert all(0 < norm < math.inf for norm in run.metric('grad_norm'))
    assert list(run.checkpoint(2).glob('*.safetensors'))
    assert (run.record['device'], run.record['kernels']) == ('npu', 'native')
    assert run.record['versions']['mindspeed'].startswith('0.')


@pytest.mark.parametrize('tuner', ['full', 'lora'])
@pytest.mark.parametrize('family', FAMILIES)
def test_in_fp32_it_equals_one_rank(example, on_mindspeed, bench, tmp_path, family, tuner):
    flags = {**example(family), **COMPARABLE, 'tuner_type': tuner}
    if tuner == 'lora':  # a new adapter is drawn differently in each layout
        flags.update(adapters=bench.job_flags(family, 'dpo', 'lora')['adapters'], lora_dropout=0, merge_lora=False)
    ranks = 8 if (family, tuner) == ('dense', 'full') else 4  # that is the example as it stands
    run = train(flags, tmp_path / 'npus', **{**on_mindspeed, 'ranks': ranks})
    assert_equals_one_rank(run, flags, tmp_path / 'one')


def test_a_resume_is_exact(example, on_mindspeed, tmp_path):
    flags = {**example('dense'), **BF16, 'lr': 1e-3, 'num_train_epochs': 2, 'save_steps': 1, 'save_total_limit': None}
    unbroken = train(flags, tmp_path / 'unbroken', **on_mindspeed)
    resumed = train(resume_flags(flags, unbroken.checkpoint(1)), tmp_path / 'resumed', **on_mindspeed)
    assert resumed.losses == unbroken.losses[1:]
