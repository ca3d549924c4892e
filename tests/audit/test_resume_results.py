"""The wrong results of resumes, checkpoints and exports apply to the right jobs, and to no others."""

import json
import math
import shutil

import pytest

from swift_guard.audit import findings
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases
from swift_guard.audit.saved import Outputs
from swift_guard.checkpoints.patch_resume_replacements import FILE_NAME as FAILED_SAMPLES
from swift_guard.patches import PATCHES
from swift_guard.run import completion

PATCH_NAMES = {
    'offload-checkpoint',
    'resume-adam-step',
    'resume-rng',
    'resume-layout',
    'resume-position',
    'resume-schedule',
    'resume-replacements',
    'whole-checkpoints',
    'export-mtp',
    'export-dtype',
    'side-files',
}
RELEASES = {'ms-swift': '4.6.0', 'megatron-core': '0.16.1', 'mcore-bridge': '1.7.0', 'peft': '0.19.0'}
FLAGS = {
    'model_type': 'qwen3',
    'tuner_type': 'full',
    'finetune': True,
    'bf16': True,
    'dataset': ['/data/a.jsonl'],
    'train_iters': 100,
    'num_train_epochs': None,
    'global_batch_size': 4,
    'micro_batch_size': 1,
    'logging_steps': 5,
    'save_steps': 10,
    'lr': 1e-4,
    'min_lr': 0,
    'lr_decay_style': 'cosine',
    'lr_decay_iters': None,
    'lr_warmup_iters': 0,
    'lr_warmup_fraction': None,
    'weight_decay': 0.1,
    'adam_beta2': 0.95,
    'sgd_momentum': 0.9,
    'optimizer': 'adam',
    'use_distributed_optimizer': True,
    'use_precision_aware_optimizer': False,
    'optimizer_cpu_offload': False,
    'main_params_dtype': 'float32',
    'tensor_model_parallel_size': 1,
    'virtual_pipeline_model_parallel_size': None,
    'data_parallel_size': 1,
    'metric_for_best_model': 'loss',
}
STEP = 50  # of the checkpoint that is resumed

CONSTANT = {'lr_decay_style': 'constant'}
EPOCHS = {'train_iters': None, 'num_train_epochs': 1}
OFFLOAD = {'optimizer_cpu_offload': True}
AWARE = {'use_precision_aware_optimizer': True}
FP32 = {'bf16': False, 'fp16': False, 'torch_dtype': 'float32'}
LORA = {'tuner_type': 'lora', 'lora_dropout': 0.05}
DP2 = {'data_parallel_size': 2}
DROPOUT = {**DP2, 'megatron_extra_kwargs': {'hidden_dropout': 0.1}}
VIT_RATE = {'is_multimodal': True, 'freeze_vit': False, 'freeze_aligner': True, 'vit_lr': 1e-5}
WEIGHTS_ONLY = {'no_load_optim': True}


def write(folder, files):
    """Write each value as JSON, under its key."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def write_log(folder, lines):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / 'logging.jsonl').write_text(''.join(json.dumps(line) + '\n' for line in lines))
    return folder


def write_model(folder, tensors):
    """Write a config, and the header of a safetensors file. `tensors` maps names to dtypes."""
    write(folder, {'config.json': {'model_type': 'qwen3'}})
    header = json.dumps({name: {'dtype': dtype, 'shape': [1]} for name, dtype in tensors.items()}).encode()
    (folder / 'model.safetensors').write_bytes(len(header).to_bytes(8, 'little') + header)
    return folder


def write_checkpoint(run, flags, step=STEP):
    files = {'args.json': flags, completion.TRACKER: step, 'iter_0/.metadata': 0, 'iter_0/0.distcp': 0}
    return write(run / f'checkpoint-{step}', {**files, 'iter_0/common.pt': 0})


def audit(flags, folder=None, patches=(), releases=None):
    job_record = {'patches': list(patches)} if patches else {}
    return findings.examine(JobFacts(flags, Releases({**RELEASES, **(releases or {})}), Outputs(folder), job_record))


def found(flags, folder=None, **options):
    """Return the sorted names of the wrong results, corrected or not. A name ends in `?` if it is only possible."""
    result = audit(flags, folder, **options)
    assert not [reason for reason, names in result.unchecked.items() if names & PATCH_NAMES]
    relevant = [finding for finding in result.findings if finding.patch in PATCH_NAMES]
    return sorted(finding.name + ('' if finding.is_certain else '?') for finding in relevant)


def resume(tmp_path, shared=None, changes=None, flag=None):
    """Write a checkpoint of a job with the `shared` flags, and return the flags that resume it with `changes`."""
    saved = {**FLAGS, **(shared or {}), 'output_dir': str(tmp_path / 'first')}
    checkpoint = str(write_checkpoint(tmp_path / 'first', saved))
    flag = flag or ('mcore_adapter' if saved['tuner_type'] == 'lora' else 'mcore_model')
    source = {flag: [checkpoint] if flag == 'adapters' else checkpoint}
    return {**saved, 'finetune': False, 'output_dir': str(tmp_path / 'second'), **source, **(changes or {})}


def cosine_log(steps, planned=100, decay=100, peak=1e-4):
    """Return the lines of a run of `planned` steps, whose rate decays over `decay` steps."""
    lines = []
    for step in steps:
        rate = peak * (1 + math.cos(math.pi * min(step / decay, 1))) / 2
        lines.append({'iteration': f'{step}/{planned}', 'loss': 1.0, 'learning_rate': round(rate, 8)})
    return lines


SCHEDULE = 'saved-schedule-stays-in-use'
# The flags of both launches, the flags that the resume changes, and the wrong results of the resume.
RESUMES = [
    ({}, {}, []),
    ({**LORA, **DP2}, {}, []),
    (EPOCHS, {}, []),
    ({}, {'train_iters': 200}, [SCHEDULE]),
    ({}, {'train_iters': 80}, [SCHEDULE]),
    ({}, {'train_iters': 200, 'finetune': True}, []),
    (CONSTANT, {'train_iters': 200}, []),
    ({'lr_decay_iters': 100}, {'train_iters': 200}, []),
    (EPOCHS, {'num_train_epochs': 2}, [SCHEDULE]),
    ({**EPOCHS, **CONSTANT}, {'num_train_epochs': 2}, []),
    ({}, {'global_batch_size': 8}, [SCHEDULE]),
    (CONSTANT, {'global_batch_size': 8}, []),
    (LORA, {'lr': 1e-5}, [SCHEDULE]),
    ({}, {'min_lr': 1e-6}, [SCHEDULE]),
    (CONSTANT, {'min_lr': 1e-6}, []),
    (CONSTANT, {'lr_warmup_iters': 10}, []),
    (CONSTANT, {'lr_warmup_iters': 60}, [SCHEDULE]),
    ({'lr_warmup_fraction': 0.1}, {'lr_warmup_fraction': None}, []),
    ({}, {'weight_decay': 0.01}, [SCHEDULE]),
    ({}, {'adam_beta2': 0.99}, [SCHEDULE]),
    ({'adam_beta2': 0.99}, {'adam_beta2': 0.95}, [f'{SCHEDULE}?']),
    ({}, {'sgd_momentum': 0.5}, []),
    (VIT_RATE, {}, ['separate-rates-lost']),
    ({**VIT_RATE, 'freeze_vit': True}, {'vit_lr': 2e-5}, []),
    ({**VIT_RATE, 'freeze_llm': True}, {}, []),
    ({**VIT_RATE, 'vit_lr': 1e-4}, {}, []),
    ({}, {**WEIGHTS_ONLY, 'train_iters': 200}, ['schedule-starts-again']),
    (CONSTANT, WEIGHTS_ONLY, []),
    ({**CONSTANT, 'lr_warmup_fraction': 0.1}, WEIGHTS_ONLY, ['schedule-starts-again']),
    ({'to_mcore': True}, WEIGHTS_ONLY, []),
    ({'streaming': True}, {'dataset': ['/mnt/a.jsonl']}, ['stream-starts-again']),
    ({'streaming': True}, {'dataset': ['/data/b.jsonl']}, []),
    ({'streaming': True, 'rlhf_type': 'grpo'}, {}, ['rollout-stream-starts-again']),
    ({'rlhf_type': 'grpo'}, {}, []),
    ({**DP2, 'save_strategy': 'epoch'}, {}, ['leftover-samples-skipped?']),
    ({**DP2, 'save_strategy': 'epoch', 'micro_batch_size': 2}, {}, []),
    ({**OFFLOAD, **AWARE}, {}, ['adam-step-count-lost']),
    ({**OFFLOAD, **AWARE, 'optimizer': 'sgd'}, {}, []),
    ({**OFFLOAD, **AWARE, **CONSTANT}, WEIGHTS_ONLY, []),
    (OFFLOAD, {}, []),  # This resume crashes.
    ({**OFFLOAD, **CONSTANT}, WEIGHTS_ONLY, ['loaded-weights-overwritten']),
    (AWARE, {}, []),
    ({}, AWARE, []),
    (AWARE, {'use_precision_aware_optimizer': False}, ['master-weights-misread']),
    ({**AWARE, **CONSTANT}, {'use_precision_aware_optimizer': False, **WEIGHTS_ONLY}, []),
    (AWARE, OFFLOAD, ['adam-step-count-lost', 'master-weights-misread']),
    ({**AWARE, 'bf16': False, 'fp16': True}, {'use_precision_aware_optimizer': False}, []),
    ({}, {'virtual_pipeline_model_parallel_size': 2}, ['optimizer-state-misplaced?']),
    ({'dist_ckpt_optim_fully_reshardable': True}, {'virtual_pipeline_model_parallel_size': 2}, []),
    ({}, {'tensor_model_parallel_size': 2}, []),
    (DROPOUT, {}, ['replicas-share-random-state']),
    (DROPOUT, {'no_load_rng': True}, []),
    (DROPOUT, {'data_parallel_size': 4}, []),
    ({**DROPOUT, 'no_save_rng': True}, {}, []),
    ({**DROPOUT, 'data_parallel_size': 1}, {}, []),
    ({**DROPOUT, 'data_parallel_random_init': True}, {}, []),
    ({'lazy_tokenize': True}, {}, ['other-replacements-after-resume?']),
    ({'lazy_tokenize': True, 'strict': True}, {}, []),
]


@pytest.mark.parametrize('shared, changes, expected', RESUMES, ids=str)
def test_a_resume_that_has_not_trained_yet(tmp_path, shared, changes, expected):
    assert found(resume(tmp_path, shared, changes)) == expected


@pytest.mark.parametrize(
    'shared, releases, expected',
    [
        (VIT_RATE, {'megatron-core': '0.19.2'}, []),
        (VIT_RATE, {'ms-swift': '4.2.3'}, []),
        ({**LORA, **DP2}, {'peft': '0.18.1'}, ['replicas-share-random-state']),
        ({**LORA, **DP2}, {'mcore-bridge': '1.8.0'}, ['replicas-share-random-state']),
        ({**LORA, **DP2, 'lora_dropout': 0}, {'peft': '0.18.1'}, []),
    ],
    ids=str,
)
def test_other_releases(tmp_path, shared, releases, expected):
    assert found(resume(tmp_path, shared), releases=releases) == expected


def test_another_rate_fails_to_load_on_newer_megatron(tmp_path):
    flags = resume(tmp_path, changes={'lr': 1e-5})
    crashed = write_log(tmp_path / 'second', [])
    assert found(flags, crashed, releases={'megatron-core': '0.19.2'}) == []
    assert found(flags, crashed) == [SCHEDULE]


@pytest.mark.parametrize(
    'changes, lines, expected',
    [
        ({}, cosine_log(range(55, 101, 5)), []),
        # The log rounds the last 18 of these rates to 0, and that is still the command's schedule.
        ({'train_iters': 20_000}, cosine_log(range(55, 20_001, 5), 20_000, 20_000), []),
        ({'train_iters': 200}, cosine_log(range(55, 201, 5), 200, decay=STEP), [SCHEDULE]),
        ({**EPOCHS, 'fp16': True}, cosine_log(range(55, 201, 5), 200, decay=STEP), [SCHEDULE]),
        ({'lr': 5e-5}, cosine_log(range(55, 101, 5)), [SCHEDULE]),
        (VIT_RATE | {'freeze_llm': True}, cosine_log(range(55, 101, 5), peak=1e-5), []),
        ({'fp16': True}, cosine_log(range(55, 101, 5), decay=110), []),  # Skipped steps hold the schedule back.
    ],
    ids=['plain', 'long', 'extended', 'extended-epochs', 'other-rate', 'vit-rate', 'fp16'],
)
def test_the_log_decides_if_the_checkpoint_is_gone(tmp_path, changes, lines, expected):
    flags = resume(tmp_path, changes=changes)
    shutil.rmtree(tmp_path / 'first')
    assert found(flags, write_log(tmp_path / 'second', lines)) == expected


def test_the_flags_of_a_rotated_checkpoint_come_from_its_run(tmp_path):
    flags = resume(tmp_path, changes={'weight_decay': 0.5})
    (tmp_path / 'first/checkpoint-50/args.json').rename(tmp_path / 'first/args.json')
    shutil.rmtree(tmp_path / 'first/checkpoint-50')
    assert found(flags) == [SCHEDULE]


def test_without_checkpoint_and_log_the_resume_is_unchecked(tmp_path):
    flags = resume(tmp_path)
    shutil.rmtree(tmp_path / 'first')
    assert set().union(*audit(flags).unchecked.values()) & PATCH_NAMES == {'resume-schedule', 'resume-layout'}


def test_the_lines_of_an_earlier_launch_in_the_same_folder_do_not_count(tmp_path):
    run = tmp_path / 'first'
    flags = resume(tmp_path, changes={'output_dir': str(run)})
    shutil.rmtree(run)
    earlier = cosine_log(range(5, 61, 5), peak=1e-3)
    assert found(flags, write_log(run, earlier + cosine_log(range(55, 101, 5)))) == []
    assert found(flags, write_log(run, earlier + cosine_log(range(55, 101, 5), peak=1e-3))) == [SCHEDULE]


def test_a_resume_through_a_link_that_has_moved_since(tmp_path):
    run = tmp_path / 'first'
    flags = resume(tmp_path, changes={'output_dir': str(run), 'mcore_model': str(run / 'last-checkpoint')})
    (run / 'last-checkpoint').symlink_to(write_checkpoint(run, flags, step=100))
    assert found(flags, write_log(run, cosine_log(range(5, 101, 5)))) == []
    assert found(flags, write_log(run, cosine_log(range(5, 101, 5), decay=STEP))) == [SCHEDULE]


def test_a_checkpoint_is_judged_by_its_runs_log_up_to_its_own_step(tmp_path):
    flags = resume(tmp_path)
    shutil.rmtree(tmp_path / 'first')
    run = write_log(tmp_path / 'second', cosine_log([55, 60]) + cosine_log([65, 70], decay=STEP))
    write(run, {'args.json': flags})
    assert found(flags, write_checkpoint(run, flags, step=60)) == []
    assert found(flags, write_checkpoint(run, flags, step=70)) == [SCHEDULE]


@pytest.mark.parametrize(
    'losses, expected',
    [([9.7, 11.9], ['master-weights-misread']), ([1.2, 1.1], []), ([1.2, 3.0], [])],
    ids=['random', 'level', 'spike'],
)
def test_a_loss_that_jumps_after_a_resume_whose_checkpoint_is_gone(tmp_path, losses, expected):
    base = write(tmp_path / 'base', {'config.json': {'vocab_size': 151_936}})
    flags = resume(tmp_path, {'model': str(base)})
    shutil.rmtree(tmp_path / 'first')
    lines = [{**line, 'loss': loss} for line, loss in zip(cosine_log([55, 60]), losses, strict=True)]
    assert found(flags, write_log(tmp_path / 'second', lines)) == expected


def test_a_jump_makes_misplaced_state_certain(tmp_path):
    flags = resume(tmp_path, changes={'virtual_pipeline_model_parallel_size': 2})
    write_log(tmp_path / 'first', cosine_log([45, 50]))
    lines = [{**line, 'loss': 8.0} for line in cosine_log([55, 60])]
    assert found(flags, write_log(tmp_path / 'second', lines)) == ['optimizer-state-misplaced']


def test_an_adapter_in_safetensors(tmp_path):
    flags = resume(tmp_path, {**LORA, **CONSTANT}, flag='adapters')
    assert found(flags) == []
    assert found({**flags, 'mcore_model': '/base-mcore', 'streaming': True}) == ['run-starts-again']
    assert found({**flags, 'mcore_model': '/base-mcore', 'adapters': [], **DROPOUT}) == []


def test_a_base_model_is_not_resumed(tmp_path):
    base = write_model(tmp_path / 'base', {})
    assert found({**FLAGS, 'finetune': False, 'model': str(base), 'streaming': True}) == []


def test_safetensors_without_a_count_of_samples(tmp_path):
    flags = resume(tmp_path, CONSTANT, flag='model')
    assert found(flags) == []
    (tmp_path / 'first/checkpoint-50/iter_0/common.pt').unlink()
    assert found(flags) == ['dataset-starts-again']
    shutil.rmtree(tmp_path / 'first/checkpoint-50/iter_0')
    assert found(flags, write_log(tmp_path / 'second', [])) == ['dataset-starts-again?']


@pytest.mark.parametrize(
    'shared, size, is_affected',
    [
        (DP2, 201, True),
        (DP2, 101, True),
        (DP2, 200, False),
        (DP2, 301, False),
        ({**DP2, 'micro_batch_size': 2}, 203, False),
        ({**DP2, 'micro_batch_size': 2, 'group_by_length': True}, 203, True),
        ({**DP2, 'data_sharding': True, 'train_dataloader_shuffle': True}, 201, False),
    ],
    ids=str,
)
def test_leftover_samples(tmp_path, shared, size, is_affected):
    flags = resume(tmp_path, shared)
    write_log(tmp_path / 'first', [{'train_dataset': f'61.3±16.7, min=28.0, max=97.0, size={size}'}])
    assert ('leftover-samples-skipped' in found(flags)) == is_affected


def test_a_checkpoint_that_has_recorded_its_failed_samples(tmp_path):
    flags = resume(tmp_path, {'lazy_tokenize': True})
    checkpoint = tmp_path / 'first/checkpoint-50'
    completion.finish(checkpoint, record={'patches': ['resume-replacements']})
    assert found(flags) == []
    write(checkpoint, {FAILED_SAMPLES: {'failed': [3]}})
    assert found(flags) == ['other-replacements-after-resume']


@pytest.mark.parametrize(
    'changes, is_affected',
    [
        ({}, True),
        ({'mcore_model': None}, False),
        ({'optimizer_cpu_offload': False}, False),
        ({'to_hf': True}, False),
        (AWARE, False),
        ({**AWARE, **FP32}, True),
        ({'optimizer_offload_fraction': 0}, True),
        ({'optimizer_offload_fraction': 0, **FP32}, False),
        (LORA, False),
        ({**LORA, 'modules_to_save': ['output_layer']}, True),
        ({**LORA, 'mcore_adapter': '/adapter'}, True),
    ],
    ids=str,
)
def test_offloading_with_loaded_weights(changes, is_affected):
    flags = {**FLAGS, **OFFLOAD, 'mcore_model': '/base-mcore', **changes}
    assert ('loaded-weights-overwritten' in found(flags)) == is_affected


@pytest.mark.parametrize(
    'missing, is_unfinished',
    [
        ([], False),
        (['iter_0'], False),  # The user keeps only the safetensors.
        (['config.json'], True),
        (['config.json', completion.TRACKER], True),
        (['iter_0/.metadata'], True),
    ],
    ids=str,
)
def test_unfinished_checkpoints(tmp_path, missing, is_unfinished):
    checkpoint = write(write_checkpoint(tmp_path, {'save_safetensors': True}), {'config.json': {}})
    for name in missing:
        (checkpoint / name).rename(tmp_path / name.replace('/', '-'))
    assert ('unfinished-checkpoint-left' in found(FLAGS, tmp_path)) == is_unfinished
    assert ('unfinished-checkpoint-loaded?' in found({**FLAGS, 'mcore_model': str(checkpoint)})) == is_unfinished


def test_a_lora_checkpoint_may_have_only_a_merged_copy(tmp_path):
    write_checkpoint(tmp_path, {'save_safetensors': True})
    write(tmp_path, {'checkpoint-50-merged/config.json': {}})
    assert found(FLAGS, tmp_path) == []


@pytest.mark.parametrize(
    'losses, changes, is_lost',
    [
        ({20: 1.0, 50: 2.0, 100: 1.5}, {}, True),
        ({20: 1.0, 50: 2.0, 100: 1.0}, {}, False),
        ({20: 3.0, 50: 1.0, 100: 1.5}, {}, False),  # The best checkpoint is still there.
        ({25: 1.0, 50: 2.0, 100: 1.5}, {}, False),  # Step 25 was never saved.
        ({20: 1.0, 50: 2.0, 100: 1.5}, {'save_total_limit': None}, False),
        ({20: 1.0, 50: 2.0, 100: 1.5}, {'greater_is_better': True}, False),
        ({20: 1.0, 50: 2.0, 100: 1.5}, {'output_dir': '/another/run'}, False),
    ],
    ids=str,
)
def test_the_best_checkpoint(tmp_path, losses, changes, is_lost):
    run = tmp_path / 'first'
    flags = resume(tmp_path, {'save_total_limit': 2}, {'output_dir': str(run), **changes})
    write_log(run, [{'iteration': f'{step}/100', 'eval_loss': loss} for step, loss in losses.items()])
    assert ('best-checkpoint-forgotten' in found(flags, run)) == is_lost


def test_the_best_checkpoint_of_a_job_that_has_not_trained_yet(tmp_path):
    flags = resume(tmp_path, {'save_total_limit': 2}, {'output_dir': str(tmp_path / 'first')})
    assert found(flags) == []
    assert found({**flags, 'split_dataset_ratio': 0.1}) == ['best-checkpoint-forgotten?']


@pytest.mark.parametrize(
    'changes, tensors, expected',
    [
        ({'mtp_num_layers': 1}, {'lm_head.weight': 'BF16'}, ['mtp-weights-not-exported']),
        ({'mtp_num_layers': 1}, {'mtp.fc.weight': 'BF16'}, []),
        ({'mtp_num_layers': 1}, {'model.layers.61.eh_proj.weight': 'BF16'}, []),
        ({}, {'lm_head.weight': 'BF16'}, []),
        (FP32, {'lm_head.weight': 'F16'}, ['float32-exported-as-float16']),
        (FP32, {'lm_head.weight': 'F32'}, []),
        (FP32, {'lm_head.weight': 'BF16'}, []),
        ({'bf16': False, 'fp16': True, 'torch_dtype': 'float16'}, {'lm_head.weight': 'F16'}, []),
    ],
    ids=str,
)
def test_an_export_with_the_flags_of_its_training(tmp_path, changes, tensors, expected):
    export = write(write_model(tmp_path / 'export', tensors), {'generation_config.json': {}})
    assert found({**FLAGS, **changes}, export) == expected


def test_an_export_with_its_own_flags(tmp_path):
    checkpoint = write_checkpoint(tmp_path, {'mtp_num_layers': 1})
    flags = {**FLAGS, 'to_mcore': True, 'mcore_model': str(checkpoint)}
    assert found(flags) == ['mtp-weights-not-exported']
    flags.update(mtp_num_layers=1, fp16=True)
    assert found({**flags, 'model_info': 'ModelInfo(torch_dtype=torch.float16)'}) == []
    assert found({**flags, 'model_info': 'ModelInfo(torch_dtype=torch.float32)'}) == ['float32-exported-as-float16']


def test_the_generation_config(tmp_path):
    missing = ['generation-config-missing']
    base = write(write_model(tmp_path / 'base', {}), {'generation_config.json': {}})
    flags = {**FLAGS, 'model': str(base), 'save_safetensors': True}
    run = write_model(tmp_path / 'run/checkpoint-5', {}).parent
    assert found(flags) == missing
    assert found({**flags, 'save_safetensors': False}) == []
    assert found(flags, run) == missing
    assert found({**flags, 'task_type': 'seq_cls'}, run) == []
    assert found({**flags, 'model': '/gone'}, run) == missing

    (base / 'generation_config.json').rename(tmp_path / 'generation_config.json')
    assert found(flags, run) == []
    (tmp_path / 'generation_config.json').rename(run / 'checkpoint-5/generation_config.json')
    assert found(flags, run) == []
    assert found(flags, run, patches=['side-files']) == missing  # The fix has mattered.


def test_the_base_model_of_an_adapter(tmp_path):
    unnamed = ['adapter-names-no-base-model']
    flags = {**FLAGS, **LORA, 'save_safetensors': True}
    assert found(flags) == unnamed
    assert found({**flags, 'mcore_model': '/base-mcore'}) == []

    write(tmp_path, {'adapter_model.safetensors': 0, 'adapter_config.json': {'base_model_name_or_path': None}})
    assert found(flags, tmp_path) == unnamed
    write(tmp_path, {'adapter_config.json': {'base_model_name_or_path': '/base'}})
    assert found(flags, tmp_path) == []


def test_each_of_these_patches_declares_a_wrong_result():
    assert {patch.name for patch in PATCHES if patch.wrong_results} >= PATCH_NAMES
