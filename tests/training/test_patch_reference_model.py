"""The reference of DPO and KTO is the model that training started from, also after a resume."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest

from swift_guard.run import resume as automatic_resume
from swift_guard.training.patch_reference_model import set_reference_flag
from swift_guard.training.reference import FILE_NAME
from tests.harness import datasets, long
from tests.harness.auditing import flagged
from tests.harness.training import RESUMABLE, as_unpatched, train, without

OFF = without('reference-model')
LN_2 = pytest.approx(math.log(2), abs=1e-6)
LORA = {'tuner_type': 'lora', 'lora_dropout': 0, 'merge_lora': False}


@pytest.fixture(scope='module')
def tuned(sft, tmp_path_factory):
    """Return the checkpoints of a full and a LoRA SFT run, each in both of upstream's formats."""
    flags = {**sft, **RESUMABLE, 'lr': 1e-2, 'train_iters': 2}
    return {
        name: train({**flags, **changes}, tmp_path_factory.mktemp(name)).checkpoint(2)
        for name, changes in {'full': {}, 'lora': LORA}.items()
    }


@pytest.mark.parametrize('flag, kind', [('mcore_model', 'full'), ('adapters', 'lora'), ('mcore_adapter', 'lora')])
def test_dpo_after_sft_starts_at_ln_2(dpo, tuned, tmp_path, flag, kind):
    flags = {**dpo, **(LORA if kind == 'lora' else {}), flag: tuned[kind], 'train_iters': 1}
    assert abs(train(flags, tmp_path / 'unpatched', env=OFF).losses[0] - math.log(2)) > 0.05
    run = train(flags, tmp_path / 'patched')
    assert run.losses[0] == LN_2
    saved = json.loads((run.checkpoint(1) / FILE_NAME).read_text())
    assert saved['format_version'] == 1
    assert saved['path'] == str(tuned[kind])
    assert run.record['reference']['fingerprint'] == saved['fingerprint']
    assert f'The DPO reference is --{saved["flag"]} {tuned[kind]}' in run.job.output
    assert 'expected ln 2' in flagged(tmp_path / 'unpatched')['reference-model']
    assert 'reference-model' not in flagged(run)
    assert 'reference-model' in [fix['patch'] for fix in run.record['fixes']['corrected']]


def test_kto_after_sft_starts_with_no_reward(dpo, tuned, tmp_path):
    rows = [{**row, 'label': index % 2 == 0} for index, row in enumerate(datasets.chat_rows(8))]
    flags = {**dpo, 'rlhf_type': 'kto', 'dataset': datasets.write_jsonl(tmp_path / 'kto.jsonl', rows)}
    flags.update(mcore_model=tuned['full'], train_iters=1)
    unpatched = train(flags, tmp_path / 'unpatched', env=OFF)
    assert abs(unpatched.metric('rewards/chosen')[0]) > 0.5
    assert 'THE REFERENCE MODEL LOOKS WRONG' in unpatched.job.output
    patched = train(flags, tmp_path / 'patched')
    assert patched.metric('rewards/chosen') == [0]
    assert 'LOOKS WRONG' not in patched.job.output
    assert 'reference-model' in flagged(unpatched)
    assert 'reference-model' not in flagged(patched)


def test_a_named_reference_is_kept(dpo, tuned, tmp_path):
    flags = {**dpo, 'mcore_model': tuned['full'], 'train_iters': 1}
    named = train({**flags, 'ref_model': dpo['model']}, tmp_path / 'named')
    assert named.losses == train(flags, tmp_path / 'unpatched', env=OFF).losses
    assert 'LOOKS WRONG' not in named.job.output
    assert 'reference-model' not in flagged(named)
    assert 'reference-model' not in [fix['patch'] for fix in named.record['fixes']['corrected']]


@pytest.mark.parametrize('start, source', [('mcore_model', 'mcore_model'), long('adapters', 'mcore_adapter')])
def test_a_resumed_run_continues_the_uninterrupted_one(dpo, tuned, tmp_path, start, source):
    kind = 'full' if start == 'mcore_model' else 'lora'
    flags = {**dpo, **RESUMABLE, **(LORA if kind == 'lora' else {}), 'save_steps': 2, 'train_iters': 4}
    uninterrupted = train({**flags, start: tuned[kind]}, tmp_path / 'uninterrupted', ranks=2)
    resume = {**flags, source: uninterrupted.checkpoint(2), 'finetune': False}
    assert train(resume, tmp_path / 'resumed', ranks=2).losses == uninterrupted.losses[2:]
    assert train(resume, tmp_path / 'unpatched', ranks=2, env=OFF).losses[0] != pytest.approx(
        uninterrupted.losses[2], abs=0.01
    )
    assert 'reference-model' in flagged(tmp_path / 'unpatched')
    assert 'reference-model' not in flagged(tmp_path / 'resumed')


@pytest.mark.long
def test_a_resume_accepts_a_reference_that_was_saved_in_another_layout(dpo, tuned, tmp_path):
    flags = {**dpo, **RESUMABLE, 'save_steps': 2, 'train_iters': 3, 'tensor_model_parallel_size': 2}
    uninterrupted = train({**flags, 'mcore_model': tuned['full']}, tmp_path / 'uninterrupted', ranks=2)
    resume = {**flags, 'mcore_model': uninterrupted.checkpoint(2), 'finetune': False}
    assert train(resume, tmp_path / 'resumed', ranks=2).losses == uninterrupted.losses[2:]


def test_an_unpatched_safetensors_checkpoint_is_not_its_own_reference(dpo, tmp_path):
    flags = {**dpo, 'save_steps': 2, 'train_iters': 3, 'lr': 1e-3}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', env=as_unpatched())
    resume = {**flags, 'model': uninterrupted.checkpoint(2), 'finetune': False}
    assert train(resume, tmp_path / 'unpatched', env=OFF).losses[0] == LN_2
    resumed = train(resume, tmp_path / 'resumed')
    assert resumed.record['reference']['path'] == str(dpo['model'])
    assert resumed.losses[0] != LN_2
    assert 'reference-model' not in flagged(uninterrupted)
    assert 'that checkpoint itself' in flagged(tmp_path / 'unpatched')['reference-model']
    assert 'reference-model' not in flagged(resumed)


def test_a_reference_that_has_changed_or_gone_stops_a_resume(dpo, tiny, tmp_path):
    model = shutil.copytree(dpo['model'], tmp_path / 'model')
    flags = {**dpo, 'model': model, 'train_iters': 2, 'save_steps': 1}
    resume = {**flags, 'model': train(flags, tmp_path / 'first').checkpoint(1), 'finetune': False}
    shutil.copy(tiny('qwen3', 1)['model'] / 'model.safetensors', model)
    assert f'The reference model {model} has changed' in train(resume, tmp_path / 'out').job.errors[0]
    shutil.rmtree(model)
    error = train(resume, tmp_path / 'out').job.errors[0]
    assert f'no longer exists: {model}. Name the reference model with --ref_model' in error
    assert len(train({**resume, 'ref_model': dpo['model']}, tmp_path / 'out').losses) == 1


INTACT_RECORD = json.dumps({'format_version': 1, 'flag': 'ref_model', 'path': 'org/model', 'fingerprint': None})


@pytest.mark.parametrize(
    'content, ref_model, is_skipped',
    [
        pytest.param(INTACT_RECORD, None, False, id='intact'),
        pytest.param(INTACT_RECORD[:20], None, True, id='truncated'),
        pytest.param(INTACT_RECORD.replace('path', 'pbth'), None, True, id='changed-key'),
        pytest.param('{"format_version": 2}', None, False, id='newer'),
        pytest.param(INTACT_RECORD[:20], 'org/model', False, id='not-needed'),
    ],
)
def test_which_reference_records_an_automatic_resume_skips(tmp_path, content, ref_model, is_skipped):
    (tmp_path / FILE_NAME).write_text(content)
    args = SimpleNamespace(rlhf_type='dpo', tuner_type='full', finetune=True, model='org/model', ref_model=ref_model)
    problems = []

    def choose_checkpoint(_args):
        problems.extend(check(tmp_path) for check in automatic_resume.checks)

    set_reference_flag(choose_checkpoint, args)
    hint = 'the file is not needed if a flag such as --ref_model names the reference model'
    assert (f'its file {FILE_NAME} is damaged ({hint})' in problems) == is_skipped


def test_an_automatic_resume_falls_back_from_a_damaged_reference_record(dpo, tmp_path):
    flags = {**dpo, **RESUMABLE, 'train_iters': 2, 'save_steps': 1}
    env = {'SWIFT_GUARD_RESUME': 'auto'}
    first = train(flags, tmp_path, env=env)
    (first.checkpoint(2) / FILE_NAME).write_text('{"format_')
    output = train(flags, tmp_path, env=env).job.succeeded().output
    assert f'checkpoint-2: its file {FILE_NAME} is damaged' in output
    assert f'Resuming from {tmp_path}/checkpoint-1.' in output


@pytest.mark.long
@pytest.mark.parametrize('tuner', [{}, LORA], ids=['full', 'lora'])
def test_dpo_from_an_mcore_checkpoint_on_8_ranks(dpo, tuned, tmp_path, tuner):
    flags = {**dpo, **tuner, 'mcore_model': tuned['full'], 'train_iters': 3, 'lr': 1e-3}
    layout = {'tensor_model_parallel_size': 2, 'pipeline_model_parallel_size': 2, 'sequence_parallel': True}
    run = train({**flags, **layout}, tmp_path / 'eight', ranks=8)
    assert run.losses[0] == LN_2
    assert run.losses[-1] < 0.68
