"""Every flag is in the ledger, and does what the ledger says of it."""

import dataclasses
import importlib.util
import json
import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from swift_guard.flags import effects, ledger
from swift_guard.flags.usage import known_flags
from tests.flags.changes import CHANGES, IGNORED, LORA, WITH_THE_SETTING
from tests.harness import datasets
from tests.harness.methods import RERANKER_TOKENS, method_job
from tests.harness.ranks import in_process
from tests.harness.releases import needs_fault
from tests.harness.supervised import say
from tests.harness.training import RESUMABLE, train

CASES = [
    pytest.param(job, first, flag, value, id=flag)
    for job, groups in CHANGES.items()
    for first, values in groups
    for flag, value in values.items()
]
JOBS = [
    pytest.param(job, first, id=f'{job}-{"-".join(first)}')
    for job, first in {json.dumps([job, first]): (job, first) for job in CHANGES for first, _ in CHANGES[job]}.values()
]
# The logged values that are compared. A time differs between any two runs, so none may be listed here.
COMPARED = [
    *('iteration', 'loss', 'grad_norm', 'learning_rate', 'eval_loss'),
    *('tokens', 'supervised_share', 'padding_share'),
    *('load_balancing_loss', 'z_loss', 'mtp_1_loss', 'loss_None'),
]
APPLY_LORA_FLAGS = {'SWIFT_GUARD_LORA_FLAGS': 'apply'}


def upstream_flags():
    from swift.megatron.arguments import MegatronPretrainArguments, MegatronRLHFArguments

    return {
        field.name for kind in (MegatronPretrainArguments, MegatronRLHFArguments) for field in dataclasses.fields(kind)
    }


def test_each_flag_is_listed_once():
    listed = Counter(name for names in ledger.KINDS.values() for name in names)
    assert listed == Counter(in_process(upstream_flags))
    assert {name for rule in (*effects.CONDITIONS, *effects.IGNORED_BY_ALL) for name in rule.flags} <= set(listed)
    assert set(listed) <= known_flags('rlhf')
    assert sorted(case.id for case in CASES) == sorted(ledger.WORKS)
    assert sorted(WITH_THE_SETTING) == sorted(ledger.WORKS_WITH_A_SETTING)


def compared_values(output_dir):
    rows = [json.loads(line) for line in (output_dir / 'logging.jsonl').read_text().splitlines()]
    # As text, because NaN differs from itself.
    return [{key: repr(row[key]) for key in COMPARED if key in row} for row in rows if 'iteration' in row]


def saved_files(output_dir):
    """List the checkpoints, their files and the links to them."""
    paths = [*output_dir.glob('checkpoint-*/**/*'), *output_dir.glob('*-checkpoint'), *output_dir.glob('last')]
    return sorted(str(path.relative_to(output_dir)) for path in paths)


@pytest.fixture(scope='module')
def outcome(sft, dpo, vision_sft, tiny, data, tmp_path_factory):
    """Return a function that runs a job with some flags changed. Each distinct job runs only once."""
    folder = tmp_path_factory.mktemp('ledger')
    rows = datasets.chat_rows(12)
    usual = {'train_iters': 3, 'lr': 1e-2, 'save_safetensors': False}
    tools = [{'name': 'tide', 'description': 'High water', 'parameters': {}}]
    thought = [say('user', 'Q'), say('assistant', '<think>\nHm.\n</think>\n\nA', loss_scale=3)]
    files = {
        'turns': [{'messages': thought + row['messages'], 'tools': tools} for row in rows],
        'columns': [{'query': 'Q', 'output': f'{index}', 'other': 'B'} for index in range(12)],
        'kto': [{**row, 'label': index > 0} for index, row in enumerate(rows)],
    }

    @cache
    def path_of(name):
        if name in files:
            return datasets.write_jsonl(folder / f'{name}.jsonl', files[name])
        if name in ('full', 'lora'):
            flags = {**sft, **RESUMABLE, **usual, 'tuner_type': name, 'train_iters': 1, 'save_safetensors': True}
            return train(flags, folder / name).checkpoint(1)
        return data['chat'] if name == 'chat' else tiny('qwen3', 1)['model']

    @cache
    def job_flags(job):
        known = {
            'sft': lambda: {**sft, 'max_length': 4096},
            'biased': lambda: {**sft, **tiny('qwen2')},
            'moe': lambda: {**sft, **tiny('qwen3_moe')},
            'vision': lambda: {**vision_sft, **tiny('qwen3_5')},
            'dpo': lambda: dpo,
            'kto': lambda: {**sft, 'rlhf_type': 'kto', 'dataset': path_of('kto')},
        }
        return known[job]() if job in known else method_job(job, sft, tmp_path_factory.mktemp(job))

    @cache
    def cached_outcome(job, changes, env, repeat):
        changes = json.loads(changes)
        for flag, value in changes.items():
            if re.fullmatch(r'\{[a-z]+\}', str(value)):  # a placeholder such as {lora}, and not JSON
                changes[flag] = path_of(value[1:-1])
        ranks = changes.pop('ranks', 1)
        out = tmp_path_factory.mktemp('run')
        run = train({**job_flags(job), **usual, **changes}, out, ranks=ranks, env=RERANKER_TOKENS | json.loads(env))
        if changes.get('strict') and 'longer than --max_length' in str(run.job.errors[0]):
            return {'refused': True}
        run.job.succeeded()
        return {'logged': compared_values(out), 'saved': saved_files(out)}

    def outcome(job, changes, env=None, repeat=False):
        """Return what the job logged and saved. With `repeat`, the result is from a second run."""
        return cached_outcome(job, json.dumps(changes), json.dumps(env or {}), repeat)

    return outcome


def assert_changes_the_run(outcome, job, first, flag, value, env=None):
    assert outcome(job, {**first, flag: value}, env) != outcome(job, first, env), f'--{flag} has no effect'


@pytest.mark.long
@pytest.mark.parametrize('job, first', JOBS)
def test_a_job_equals_itself(outcome, job, first):
    assert outcome(job, first) == outcome(job, first, repeat=True)


def test_a_flag_without_effect_fails_the_check_and_one_with_an_effect_passes(outcome):
    assert_changes_the_run(outcome, 'sft', {}, 'lr', 1e-3)
    with pytest.raises(AssertionError, match='--max_new_tokens has no effect'):
        assert_changes_the_run(outcome, 'sft', {}, 'max_new_tokens', 3)


@pytest.mark.long
@pytest.mark.parametrize('job, first, flag, value', CASES)
def test_a_working_flag_changes_the_run(outcome, job, first, flag, value):
    assert_changes_the_run(outcome, job, first, flag, value)


@pytest.mark.long
@needs_fault('lora-flags')
@pytest.mark.parametrize('flag, value', WITH_THE_SETTING.items())
def test_a_flag_that_needs_the_setting_works_only_with_it(outcome, flag, value):
    assert_changes_the_run(outcome, 'sft', LORA, flag, value, APPLY_LORA_FLAGS)
    assert outcome('sft', {**LORA, flag: value}) == outcome('sft', LORA)


@pytest.mark.long
def test_ignored_flags_change_nothing(outcome):
    assert sorted(IGNORED) == sorted(ledger.KINDS['Ignored'])
    without_effect = {**IGNORED, 'ref_model_sync_steps': 1, 'lora_rank': 2, 'temperature': 5, 'beta': 9}
    assert outcome('sft', without_effect) == outcome('sft', {})


def test_a_flag_that_is_said_to_be_never_read_is_not_read():
    package = Path(importlib.util.find_spec('swift').origin).parent
    source = ''.join(path.read_text() for path in (package / 'megatron').rglob('*.py'))
    read = set(re.findall(r"(?:\b(?:self|args)\.|getattr\([\w.]+, ')(\w+)", source))
    assert 'teacher_model_type' in read
    assert read.isdisjoint(ledger.NEVER_READ)


def test_a_flag_has_one_reason_to_be_ignored_by_every_method():
    listed = Counter(name for rule in effects.IGNORED_BY_ALL for name in rule.flags)
    assert [name for name, count in listed.items() if count > 1] == []


@pytest.mark.parametrize('method, warned', [('gkd', False), (None, True)])
def test_the_teachers_model_type_is_for_gkd(method, warned):
    warnings = effects.warnings(['teacher_model_type'], SimpleNamespace(rlhf_type=method))
    assert bool(list(warnings)) == warned


def note_what_upstream_reads():
    """Set up a job to report the names of the arguments that ms-swift's own code has read."""
    from swift.megatron.arguments import MegatronSftArguments

    read = set()

    def note(self, name):
        file = sys._getframe(1).f_code.co_filename
        if 'swift_guard' not in file and '/swift/' in file:
            read.add(name)
        return object.__getattribute__(self, name)

    MegatronSftArguments.__getattribute__ = note
    return lambda: read


@pytest.mark.long
def test_what_is_passed_on_is_read_by_a_real_run(resumable, vision_sft, tmp_path):
    busy = {**resumable, 'train_iters': 2, 'manual_gc': True, 'val_dataset': resumable['dataset'], 'eval_iters': 1}
    busy.update(dataloader_num_workers=1, packing=True, micro_batch_size=1, overlap_grad_reduce=True)
    busy.update(
        dist_ckpt_optim_fully_reshardable=True, async_save=True, tuner_type='lora', unknown=1, ignore_args_error=True
    )
    saved = train({**resumable, 'save_safetensors': True}, tmp_path / 'first').checkpoint(2)
    resumes = {**resumable, 'mcore_model': saved, 'model': saved, 'finetune': False, 'load_args': True}
    jobs = (busy, resumes, {**vision_sft, 'train_iters': 1, 'freeze_vit': False})
    runs = (train(job, tmp_path / str(index), note_what_upstream_reads) for index, job in enumerate(jobs))
    first, from_saved_flags, last = (run.job.succeeded().results[0] for run in runs)
    read = first | last
    assert set(ledger.PASSED_ON) - read - from_saved_flags == set()
    assert read.intersection(ledger.FOR_GRPO_AND_GKD) <= {'teacher_model', 'router_replay_mode'}
