"""Patches that only watch cannot hurt a job, and add no file access or collective to its steps."""

import inspect
import sys
import threading
import time
from collections import Counter
from functools import partial

import pytest

from swift_guard.patches import ALWAYS, PATCHES
from tests.harness import datasets, long
from tests.harness.training import BALANCED, BF16, KEPT, LEAN, PRECOMPUTED, SHARED, logged_steps, train, without
from tests.supervision.test_patch_watchdog import set_timeout_after_start_up

OBSERVERS = {
    f'{hooks.name}.{observer.function.__name__}': observer
    for hooks in (*PATCHES, *ALWAYS)
    for observer in hooks.observers
}
FAILED = 'has failed, and stops watching this process'
ALL_OPTIONS = {**BALANCED, **LEAN, **PRECOMPUTED, **SHARED, **KEPT, 'SWIFT_GUARD_SKIP_NON_FINITE': 1}
# The flags and settings without which a patch's observers do not run.
NEEDED_TO_REACH = {
    'keep-activations': (
        {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1},
        {'SWIFT_GUARD_KEEP_ACTIVATIONS': '1MiB'},
    )
}


def is_generator(name):
    return inspect.isgeneratorfunction(OBSERVERS[name].function)


def plant(names, late=False, ranks=(0,)):
    """Make these observers raise. A generator raises before upstream runs, or with `late` after that."""
    import os

    def raise_now(*_):
        raise OSError('planted')

    def raising_in(function):
        def generator(record):
            if late:
                yield from function(record)
            raise_now()

        return generator

    if int(os.environ['RANK']) in ranks:
        for name in names:
            observer = OBSERVERS[name]
            observer.function = raising_in(observer.function) if is_generator(name) else raise_now


@pytest.fixture(scope='module')
def job(dpo, tmp_path_factory):
    """A job that reaches the observers that are on by default: DPO with LoRA, an evaluation and a save."""
    validation = datasets.write_jsonl(tmp_path_factory.mktemp('rows') / 'val.jsonl', datasets.preference_rows(4))
    return {**dpo, 'tuner_type': 'lora', 'merge_lora': False, 'train_iters': 3, 'val_dataset': validation}


@pytest.fixture(scope='module')
def healthy(job, tmp_path_factory):
    run = train(job, tmp_path_factory.mktemp('healthy'), ranks=2)
    assert FAILED not in run.job.succeeded().output
    return run


def assert_unharmed(run, healthy, patches):
    assert run.job.succeeded().exit_codes == [0, 0]
    assert run.losses == healthy.losses
    assert run.metric('grad_norm') == healthy.metric('grad_norm')
    assert run.checkpoint(3).is_dir()
    for patch in patches:
        assert run.job.log(0).count(f'{patch} {FAILED}') == 1


def of_steps(name):
    moment = getattr(OBSERVERS[name], 'moment', None)
    return (
        moment and moment.event.name in ('step', 'forward', 'iteration') and not name.startswith(('timeline', 'slow'))
    )


def test_errors_in_all_observers_of_a_step_on_one_rank(job, healthy, tmp_path):
    # timeline and slow-ranks would stop with throughput, which they need, before their own error.
    names = [name for name in OBSERVERS if of_steps(name)]
    run = train(job, tmp_path, partial(plant, names), ranks=2)
    assert_unharmed(run, healthy, {name.partition('.')[0] for name in names})
    assert 'Throughput is no longer logged' in run.job.log(1)
    assert 'tokens' not in logged_steps(tmp_path)[-1]


@pytest.mark.long
@pytest.mark.parametrize(
    'name, late', [(name, late) for name in OBSERVERS for late in (False, True) if is_generator(name) or not late]
)
def test_an_error_in_each_observer(job, healthy, tmp_path, name, late):
    patch = name.partition('.')[0]
    flags, env = NEEDED_TO_REACH.get(patch, ({}, {}))
    run = train({**job, **flags}, tmp_path, partial(plant, [name], late, ranks=(0, 1)), ranks=2, env=env)
    assert_unharmed(run, healthy, [patch])


def slow_steps():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    step = BaseMegatronTrainer.train_step
    BaseMegatronTrainer.train_step = lambda *args: time.sleep(1.5) or step(*args)


@pytest.mark.long
def test_a_watchdog_without_its_observers_does_not_take_the_job_for_hung(sft, tmp_path):
    setups = partial(plant, ['watchdog.show_each_batch']), slow_steps, set_timeout_after_start_up
    run = train({**sft, 'train_iters': 10}, tmp_path, *setups, env={'SWIFT_GUARD_HANG_TIMEOUT': 5})
    assert len(run.losses) == 10
    assert f'watchdog {FAILED}' in run.job.output


def count_files_and_collectives(meddle=False):
    """The rank's result is what the training thread opened and started, in all steps but the last, which saves."""
    import torch
    import torch.distributed as dist
    from swift.megatron.trainers.base import BaseMegatronTrainer

    run_step = BaseMegatronTrainer.run_train_step
    seen = Counter()
    counting = False

    def note_open(event, arguments):
        if event == 'open' and counting and threading.current_thread() is threading.main_thread():
            seen[f'open {arguments[0]}'] += 1

    def collectives():
        counts = Counter()
        for group in dist.distributed_c10d._world.pg_map:
            counts[f'collective in {group.group_desc}'] += group._get_sequence_number_for_group()
        return counts

    def counted(self, *iterators):
        nonlocal counting
        if self.state.iteration + 1 == self.args.train_iters:
            return run_step(self, *iterators)
        before = collectives()
        counting = True
        if meddle:
            open(__file__).close()
            dist.all_reduce(torch.zeros(1))
        more = run_step(self, *iterators)
        counting = False
        seen.update(collectives() - before)
        return more

    sys.addaudithook(note_open)
    BaseMegatronTrainer.run_train_step = counted
    return lambda: seen


def added_to_the_steps(flags, folder, env, setup=count_files_and_collectives):
    """Return, for each rank, what it does more often than in unpatched ms-swift."""
    flags = {**flags, 'train_iters': 4}
    unpatched = train(flags, folder / 'unpatched', count_files_and_collectives, ranks=2, env=without('all'))
    patched = train(flags, folder / 'patched', setup, ranks=2, env=env)
    assert all(unpatched.job.succeeded().results)
    return [
        dict(ours - theirs) for ours, theirs in zip(patched.job.succeeded().results, unpatched.job.results, strict=True)
    ]


@pytest.mark.parametrize(
    'method, changes, env',
    [
        ('sft', {}, {}),
        ('dpo', {'loss_type': 'ipo'}, ALL_OPTIONS),
        long('dpo', {}, {}),
        long('sft', {}, ALL_OPTIONS),
        long('sft', {'padding_free': False, 'pipeline_model_parallel_size': 2}, {}),
        long('dpo', {'tuner_type': 'lora', 'tensor_model_parallel_size': 2}, {}),
        long('sft', {**BF16, 'optimizer_cpu_offload': True}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else '+'.join(value).replace('SWIFT_GUARD_', ''),
)
def test_a_step_opens_no_file_and_starts_no_collective_of_ours(request, tmp_path, method, changes, env):
    added = added_to_the_steps({**request.getfixturevalue(method), **changes}, tmp_path, env)
    assert not any(added), str(added)


@pytest.mark.long
def test_an_added_file_and_collective_would_be_noticed(sft, tmp_path):
    added = added_to_the_steps(sft, tmp_path, {}, partial(count_files_and_collectives, meddle=True))
    assert added[0] == {f'open {__file__}': 3, 'collective in default_pg': 3}
