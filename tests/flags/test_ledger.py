"""Every flag is in the ledger, and does what the ledger says of it."""

import dataclasses
import json
import sys
from collections import Counter
from functools import cache

import pytest

from swift_guard.flags import effects, ledger
from swift_guard.launcher.usage import known_flags
from tests.flags.changes import CHANGES
from tests.harness import datasets
from tests.harness.methods import RERANKER_TOKENS, method_job
from tests.harness.ranks import in_process
from tests.harness.supervised import say
from tests.harness.training import RESUMABLE, train

CASES = [
    pytest.param(job, first, flag, value, id=flag)
    for job, groups in CHANGES.items()
    for first, values in groups
    for flag, value in values.items()
]
TIMES = ('elapsed_time', 'remaining_time', 'memory(GiB)', 'train_speed(s/it)')
ENV = {**RERANKER_TOKENS, 'SWIFT_GUARD_LORA_FLAGS': 'apply'}


def upstreams_flags():
    from swift.megatron.arguments import MegatronPretrainArguments, MegatronRLHFArguments

    return {
        field.name for kind in (MegatronPretrainArguments, MegatronRLHFArguments) for field in dataclasses.fields(kind)
    }


def test_each_flag_stands_once():
    listed = Counter(name for names in ledger.KINDS.values() for name in names.split())
    assert listed == Counter(in_process(upstreams_flags))
    assert {name for rule in (*effects.CONDITIONS, *effects.IGNORED_BY_ALL) for name in rule.flags.split()} <= set(
        listed
    )
    assert set(listed) <= known_flags('rlhf')
    assert sorted(case.id for case in CASES) == sorted(ledger.WORKS.split())


@pytest.fixture(scope='module')
def outcome(sft, dpo, vision_sft, tiny, data, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp('ledger'), datasets.chat_rows(12)
    usual = {'train_iters': 3, 'lr': 1e-2, 'save_safetensors': False}
    tools = [{'name': 'tide', 'description': 'High water', 'parameters': {}}]
    thought = [say('user', 'Q'), say('assistant', '<think>\nHm.\n</think>\n\nA', loss_scale=3)]
    files = {
        'turns': [{'messages': thought + row['messages'], 'tools': tools} for row in rows],
        'columns': [{'query': 'Q', 'output': f'{index}', 'other': 'B'} for index in range(12)],
        'kto': [{**row, 'label': index > 0} for index, row in enumerate(rows)],
    }

    @cache
    def made(name):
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
            'kto': lambda: {**sft, 'rlhf_type': 'kto', 'dataset': made('kto')},
        }
        return known[job]() if job in known else method_job(job, sft, tmp_path_factory.mktemp(job))

    @cache
    def of(job, changes):
        changes = json.loads(changes)
        changes = {key: made(v[1:-1]) if str(v)[:1] == '{' and v[1:-1].isalpha() else v for key, v in changes.items()}
        ranks, out = changes.pop('ranks', 1), tmp_path_factory.mktemp('run')
        run = train({**job_flags(job), **usual, **changes}, out, ranks=ranks, env=ENV)
        if changes.get('strict'):
            return 'longer than --max_length' in run.job.errors[0]
        run.job.succeeded()
        logged = [json.loads(line) for line in (out / 'logging.jsonl').read_text().splitlines()]
        numbers = [
            {key: value for key, value in row.items() if key not in TIMES} for row in logged if 'iteration' in row
        ]
        return numbers, sorted(str(path.relative_to(out)) for path in out.rglob('*') if 'runs' not in path.parts)

    return lambda job, changes: of(job, json.dumps(changes))


@pytest.mark.long
@pytest.mark.parametrize('job, first, flag, value', CASES)
def test_a_working_flag_changes_the_run(outcome, job, first, flag, value):
    changed = outcome(job, {**first, flag: value})
    assert changed and changed != outcome(job, first)


@pytest.mark.long
def test_ignored_flags_change_nothing(outcome):
    idle = {'attn_impl': 'eager', 'max_new_tokens': 3, 'init_strategy': 'zero', 'sequence_parallel_size': 2}
    idle.update(sequence_packing_scheduler='dp_balanced', ref_model_sync_steps=1, lora_rank=2, temperature=5, beta=9)
    assert outcome('sft', idle) == outcome('sft', {})


def note_what_upstream_reads():
    from swift.megatron.arguments import MegatronSftArguments

    read = set()

    def note(self, name):
        if 'swift_guard' not in (file := sys._getframe(1).f_code.co_filename) and '/swift/' in file:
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
    assert set(ledger.PASSED_ON.split()) - read - from_saved_flags == set()
    assert read.intersection(ledger.FOR_GRPO_AND_GKD.split()) <= {'teacher_model', 'router_replay_mode'}
