"""`rehearse` passes correct jobs, and finds a layout that trains wrongly and data that cannot be used."""

import pytest

from swift_guard.preflight.job import CP, EP, PP, TP
from tests.harness import datasets, real_sizes
from tests.harness.checking import command, report, swift_guard
from tests.harness.ranks import in_process
from tests.harness.training import OFFLINE, has_fault, without


def statuses(result):
    return {check['name']: check['status'] for check in result.get('checks', ())}


def test_a_large_job_is_shrunken_trained_resumed_and_compared(data, tmp_path):
    model = in_process(real_sizes.build, 'Qwen3-8B', tmp_path / 'model')
    flags = {**OFFLINE, **model, 'rlhf_type': 'dpo', 'dataset': data['preferences'], 'num_train_epochs': 1, PP: 2}
    result = report('rehearse', {**flags, 'output_dir': tmp_path / 'out'}, '--max-ranks', 3, nodes=2, ranks=8)

    all_checks = ('train', 'evaluate', 'replicas', 'save', 'resume', 'layout', 'transformers')
    assert statuses(result) == dict.fromkeys(all_checks, 'ok'), str(result)
    assert result['ranks'] == 2
    assert result['layout'] == 'PP 2, DP 1'
    assert 'layers from 36 to 2' in result['changed']
    assert 'DP from 8 to 1' in result['changed']
    assert not (tmp_path / 'out').exists()


def test_a_layout_that_trains_wrongly_is_found(sft, tiny):
    if has_fault('expert-gradients'):
        patch = 'expert-gradients'
        flags = {**sft, **tiny('qwen3_moe'), TP: 2, 'sequence_parallel': True}
    else:
        patch = 'mtp-context-parallel'
        flags = {**sft, **tiny('qwen3_5'), CP: 2, 'mtp_num_layers': 1}
    code, output = swift_guard('rehearse', *command(flags, ranks=2), env=without(patch))
    assert code == 1, output
    assert 'FAULT    layout: Compared with one rank in fp32, the ' in output


def test_data_that_cannot_be_trained_on_is_named(sft):
    (fault,) = report('rehearse', {**sft, 'max_length': 8})['faults']
    assert 'None of the first rows of the data can be used for training' in fault['message']
    assert 'max_length(8)' in fault['message']

    (fault,) = report('rehearse', {**sft, 'dataset': 'gone.jsonl'})['faults']
    assert 'gone.jsonl is not on this machine' in fault['message']


@pytest.mark.long
@pytest.mark.parametrize(
    'model_name, row_kind, changes',
    [
        ('Moonlight-16B-A3B', 'chat', {EP: 2, PP: 2, 'decoder_last_pipeline_num_layers': 13, 'packing': True}),
        ('Qwen2.5-7B', 'chat', {TP: 2, PP: 2, 'virtual_pipeline_model_parallel_size': 2, 'tuner_type': 'lora'}),
        ('Qwen3-4B', 'chat', {'context_parallel_size': 2, 'streaming': True, 'fp8_format': 'e4m3'}),
        ('Qwen3-30B-A3B', 'preferences', {'rlhf_type': 'dpo', EP: 4, 'tuner_type': 'lora'}),
        ('Qwen3-30B-A3B', 'preferences', {'rlhf_type': 'dpo', EP: 4, 'tuner_type': 'lora', 'merge_lora': False}),
    ],
)
def test_other_architectures_and_flags(tmp_path, model_name, row_kind, changes):
    rows = datasets.chat_rows(200) if row_kind == 'chat' else datasets.preference_rows(200)
    flags = {**OFFLINE, **in_process(real_sizes.build, model_name, tmp_path / 'model'), 'train_iters': 100, **changes}
    result = report('rehearse', {**flags, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}, ranks=4)
    assert result['ok'], str(result)
    assert statuses(result).get('layout') == 'ok', str(result)


@pytest.mark.long
def test_images(vision_sft):
    assert report('rehearse', {**vision_sft, EP: 2}, ranks=2)['ok']
