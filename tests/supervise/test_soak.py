"""`make soak`: a long job that is broken again and again, and a long one that is not."""

import random
import re
from pathlib import Path

import psutil
import pytest

from swift_guard.checkpoint import completion
from swift_guard.supervise import report
from tests.harness.faults import start
from tests.harness.mounts import mount_privately
from tests.harness.nodes import launch, processes_with
from tests.harness.training import RESUMABLE, logged_steps
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.long
STEPS, SAVE_STEPS = 1000, 10
EXIT_CODES = {
    'kill': {137},
    'kill-in-save': {137},
    'segfault': {139},
    'sigterm': {143},
    'suspend': {124},
    'full-disk': {1},
    'kill-launcher': {-9, 1, 137},
}


def seeded_faults():
    rng = random.Random(7)
    kinds = (list(EXIT_CODES) * 3)[:20]
    rng.shuffle(kinds)
    for index, kind in enumerate(kinds):
        step = 48 * index + rng.randint(25, 45)
        yield kind, step // SAVE_STEPS * SAVE_STEPS if kind in ('kill-in-save', 'full-disk') else step, rng.randrange(2)


def test_twenty_faults_change_nothing(sft, tmp_path):
    disk = tmp_path / 'disk'
    mount_privately(disk, '-t', 'tmpfs', '-o', 'size=64m', 'tmpfs')
    flags = {**sft, **RESUMABLE, 'train_iters': STEPS, 'save_steps': SAVE_STEPS, 'save_total_limit': 2}
    flags.update(train_dataloader_shuffle=True, lr_decay_style='cosine', add_version=True)
    flags['megatron_extra_kwargs'] = '{"hidden_dropout": 0.1}'  # so that the random state matters
    env = {'SWIFT_GUARD_RESUME': 'auto', 'SWIFT_GUARD_HANG_TIMEOUT': 20, 'BALLAST': disk / 'ballast'}
    launch({**flags, 'output_dir': tmp_path / 'unbroken'}, env, nodes=2).wait(1800).succeeded()

    out, expected_start = disk / 'out', []
    for kind, step, rank in [*seeded_faults(), (None, STEPS, 0)]:
        nodes = launch({**flags, 'output_dir': out}, {**env, 'FAULT': f'{kind},{step},{rank}' * bool(kind)}, nodes=2)
        nodes.wait()
        print(f'{kind} in step {step}: exit codes {nodes.exit_codes}', flush=True)
        assert set(nodes.exit_codes) <= EXIT_CODES.get(kind, {0}), nodes.output[-8000:]
        assert re.findall(r'Resuming from .*checkpoint-(\d+)\.', nodes.output) == expected_start
        wait_until(lambda: not processes_with('JOB', out), 30)
        (disk / 'ballast').unlink(missing_ok=True)
        stopped = re.findall(r'Stopped by SIGTERM after step (\d+)', nodes.log(0))
        expected_start = stopped or [str((step - 1) // SAVE_STEPS * SAVE_STEPS)]

    (broken,), (unbroken,) = out.iterdir(), (tmp_path / 'unbroken').iterdir()
    assert logged_steps(broken)[-1]['iteration'] == f'{STEPS}/{STEPS}'
    assert logged_steps(broken)[-1]['loss'] == logged_steps(unbroken)[-1]['loss']
    weights = [Path(run, f'checkpoint-{STEPS}/model.safetensors').read_bytes() for run in (broken, unbroken)]
    assert weights[0] == weights[1]
    assert [completion.flaw_as_a_whole(path) for path in broken.glob('checkpoint-*')] == [None, None]


def measure_memory():
    """Resident bytes of the rank and of its watchdog, after the warm-up and at the end."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    step, readings = BaseMegatronTrainer.train_step, []

    def step_and_measure(trainer, batches):
        if trainer.state.iteration in (200, STEPS - 1):
            watchdog = min(psutil.Process().children(), key=psutil.Process.create_time)
            readings.append([each.memory_info().rss for each in (psutil.Process(), watchdog)])
        return step(trainer, batches)

    BaseMegatronTrainer.train_step = step_and_measure
    return lambda: readings


def test_a_healthy_job_raises_no_alarm_and_does_not_grow(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'train_iters': STEPS, 'save_steps': 100, 'split_dataset_ratio': 0.2}
    flags.update(tensor_model_parallel_size=2, pipeline_model_parallel_size=2, logging_steps=50)
    run = start(flags, tmp_path, measure_memory, ranks=4, nodes=2, env={'SWIFT_GUARD_HANG_TIMEOUT': 60})
    run.job.wait(timeout=3600).succeeded()
    assert report.newest(tmp_path) is None
    assert 'No progress' not in run.job.output
    growth = [[(new - old) / 2**20 for old, new in zip(*readings, strict=True)] for readings in run.job.results]
    ranks, watchdogs = zip(*growth, strict=True)
    print(f'Growth from step 200 to {STEPS}, at most: {max(ranks):.1f} MiB a rank, {max(watchdogs):.1f} MiB a watchdog')
    assert max(ranks) < 10
    assert max(watchdogs) < 1
