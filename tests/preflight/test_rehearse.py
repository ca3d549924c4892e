import pytest

from swift_guard.preflight.job import CP, EP, PP, TP
from tests.harness import datasets, real_sizes
from tests.harness.checking import command, report, swift_guard
from tests.harness.ranks import in_process
from tests.harness.training import OFFLINE, has_fault, without


def statuses(found):
    return {check['name']: check['status'] for check in found.get('checks', ())} or found


def test_a_large_job_is_shrunken_trained_resumed_and_compared(data, tmp_path):
    model = in_process(real_sizes.build, 'Qwen3-8B', tmp_path / 'model')
    flags = {**OFFLINE, **model, 'rlhf_type': 'dpo', 'dataset': data['preferences'], 'num_train_epochs': 1, PP: 2}
    found = report('rehearse', {**flags, 'output_dir': tmp_path / 'out'}, '--max-ranks', 3, nodes=2, ranks=8)
    assert statuses(found) == dict.fromkeys(('train', 'evaluate', 'replicas', 'save', 'resume', 'layout'), 'ok')
    assert (found['ranks'], found['layout']) == (2, 'PP 2, DP 1')
    assert {'layers 36 to 2', 'DP 8 to 1'} <= set(found['changed'])
    assert not (tmp_path / 'out').exists()


def test_it_finds_a_layout_that_trains_wrongly(sft, tiny):
    if has_fault('expert-gradients'):
        patch, flags = 'expert-gradients', {**sft, **tiny('qwen3_moe'), TP: 2, 'sequence_parallel': True}
    else:
        patch, flags = 'mtp-context-parallel', {**sft, **tiny('qwen3_5'), CP: 2, 'mtp_num_layers': 1}
    code, output = swift_guard('rehearse', *command(flags, ranks=2), env=without(patch))
    assert (code, 'FAULT    layout: against one rank in fp32, the ' in output) == (1, True), output


def test_data_that_cannot_be_trained_on_is_named(sft):
    (fault,) = report('rehearse', {**sft, 'max_length': 8})['faults']
    assert 'Nothing at the start of the data can be trained on' in fault['message']
    assert 'max_length(8)' in fault['message']
    (fault,) = report('rehearse', {**sft, 'dataset': 'gone.jsonl'})['faults']
    assert 'gone.jsonl is not on this machine' in fault['message']


@pytest.mark.long
@pytest.mark.parametrize(
    'name, rows, changes',
    [
        ('Moonlight-16B-A3B', 'chat', {EP: 2, PP: 2, 'decoder_last_pipeline_num_layers': 13, 'packing': True}),
        ('Qwen2.5-7B', 'chat', {TP: 2, PP: 2, 'virtual_pipeline_model_parallel_size': 2, 'tuner_type': 'lora'}),
        ('Qwen3-4B', 'chat', {'context_parallel_size': 2, 'streaming': True, 'fp8_format': 'e4m3'}),
        ('Qwen3-30B-A3B', 'preferences', {'rlhf_type': 'dpo', EP: 4, 'tuner_type': 'lora'}),
        ('Qwen3-30B-A3B', 'preferences', {'rlhf_type': 'dpo', EP: 4, 'tuner_type': 'lora', 'merge_lora': False}),
    ],
)
def test_other_architectures_and_flags(tmp_path, name, rows, changes):
    made = datasets.chat_rows(200) if rows == 'chat' else datasets.preference_rows(200)
    flags = {**OFFLINE, **in_process(real_sizes.build, name, tmp_path / 'model'), 'train_iters': 100, **changes}
    found = report('rehearse', {**flags, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', made)}, ranks=4)
    assert (found['ok'], statuses(found).get('layout')) == (True, 'ok'), str(found)


@pytest.mark.long
def test_images(vision_sft):
    assert report('rehearse', {**vision_sft, EP: 2}, ranks=2)['ok']
