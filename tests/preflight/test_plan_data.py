"""`plan` reads the data if it is on this machine, and counts it as the job does."""

import json

import pytest

from tests.harness import datasets, real_sizes
from tests.harness.checking import report, report_of, swift_guard
from tests.harness.preparing import caches
from tests.harness.ranks import in_process
from tests.harness.reading import chats
from tests.harness.training import OFFLINE, OFFLOAD, RESUMABLE, argv, train, without

RECOMPUTE = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}


@pytest.fixture(scope='module')
def large(tmp_path_factory):
    return {**OFFLINE, **in_process(real_sizes.build, 'Qwen3-8B', tmp_path_factory.mktemp('large')), 'train_iters': 10}


def test_rows_steps_and_disk_are_those_of_the_real_run(sft, tmp_path):
    rows = [*datasets.chat_rows(21), *chats([('Hi', 'x' * 300)])]
    flags = {**sft, **RESUMABLE, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}
    flags.update(train_iters=None, num_train_epochs=2, save_steps=4)
    result = report('plan', flags)
    run = train(flags, tmp_path / 'out')

    data = result['data']
    assert result['steps'] == len(run.losses)
    assert data['rows'] == 21
    assert data['dropped'] == 1
    assert f'Token Length: {data["tokens"] / 21:.6f}' in run.job.output
    assert f'max={data["longest"]}.0' in run.job.output
    checkpoints = list(run.output_dir.glob('checkpoint-*'))
    assert result['disk_bytes'] == len(checkpoints) * result['checkpoint_bytes']
    assert result['disk_bytes'] > 0


def test_data_that_is_too_small_or_missing(sft):
    small = report('plan', {**sft, 'global_batch_size': 512, 'train_iters': None, 'num_train_epochs': 1})
    assert '--global_batch_size' in small['faults'][0]['message']
    assert '40 samples' in '\n'.join(report('plan', {**sft, 'global_batch_size': 512})['warnings'])
    assert '/gone' in '\n'.join(report('plan', {**sft, 'cached_dataset': '/gone'})['warnings'])


def test_memory_follows_the_real_lengths_and_needless_savings_are_named(large, data):
    flags = {**large, **OFFLOAD, **RECOMPUTE, 'max_length': 131072, 'dataset': data['chat']}
    result = report('plan', flags, ranks=8)
    assert result['planned_length'] == result['data']['longest']
    assert result['longest_that_fits'] > result['planned_length']
    assert result['ok']
    assert result['alternatives'] == []
    assert result['needless'][-1]['flags'] == dict.fromkeys({**OFFLOAD, **RECOMPUTE})

    nearly_full = report('plan', {**flags, 'dataset': 'some/data', 'max_length': 16384, 'packing': True}, ranks=8)
    assert 'recompute_granularity' not in str(nearly_full['needless'])


def test_any_ascend_variable_names_the_device_from_a_yaml_file(sft, tmp_path):
    import yaml

    flags = {**sft, 'model': str(sft['model']), 'dataset': str(sft['dataset'])}
    (tmp_path / 'job.yaml').write_text(yaml.safe_dump({'ENV': {'HCCL_CONNECT_TIMEOUT': 600}, **flags}))
    assert report_of(['plan', 'megatron', 'sft', tmp_path / 'job.yaml'])['device']['name'] == '910B'


@pytest.mark.parametrize(
    'changes, env, kept, dropped',
    [
        pytest.param({}, {}, 16, 4, id='stored'),
        pytest.param({'lazy_tokenize': True}, {}, 17, 3, id='lazy', marks=pytest.mark.long),
        pytest.param({}, without('tokenise-once'), 17, 3, id='not-stored', marks=pytest.mark.long),
    ],
)
def test_plan_and_data_count_the_same_rows(sft, tmp_path, changes, env, kept, dropped):
    too_long = chats([('Hi', 'x' * 300)])
    rows = [*datasets.chat_rows(16), *too_long, {'query': 'No answer'}, {'query': None, 'response': 'No question'}]
    flags = {**sft, **changes, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}
    flags['val_dataset'] = datasets.write_jsonl(tmp_path / 'val.jsonl', [*datasets.chat_rows(4), *too_long])
    planned = report('plan', flags, env=env)['data']
    prepared = json.loads(swift_guard('data', '--json', *argv(flags), env={**caches(tmp_path), **env})[1])
    assert planned['rows'] == kept
    assert prepared['train_rows'] == kept
    assert planned['dropped'] == dropped
    assert sum(prepared['dropped'].values()) == dropped
    assert planned['tokens'] == prepared['tokens']['total']


@pytest.mark.long
def test_replaced_rows_count_towards_the_steps(sft, tmp_path):
    rows = [*datasets.chat_rows(8), *chats([('Hi', 'x' * 300)] * 8)]
    flags = {**sft, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows), 'lazy_tokenize': True}
    flags.update(train_iters=None, num_train_epochs=1)
    assert report('plan', flags)['steps'] == len(train(flags, tmp_path / 'out').losses)


@pytest.mark.long
def test_a_micro_batch_includes_upstreams_padding(sft):
    flags = {**sft, 'padding_free': False, 'micro_batch_size': 2}
    plain = report('plan', flags)
    assert plain['tokens_in_a_micro_batch'] == 2 * plain['planned_length']
    assert plain['planned_length'] < 128
    assert report('plan', {**flags, 'fp8_recipe': 'blockwise'})['tokens_in_a_micro_batch'] == 2 * 128
