"""Soak tests: a long job that suffers 63 faults, its short form with 3, and a long job that suffers none."""

import contextlib
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from swift_guard.checkpoints import checksums
from swift_guard.run import completion, report
from tests.harness import ROOT
from tests.harness.faults import start
from tests.harness.mounts import mount_privately, needs_mounts
from tests.harness.nodes import launch, processes_with
from tests.harness.probes import count_as_upstream
from tests.harness.training import RESUMABLE, logged_steps, train
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.long
STEPS = 280
HEALTHY_STEPS = 1000
SAVE_STEPS = 4
HANG_SECONDS = 30
# Faults that fault_plugin.py causes inside a rank, and the exit codes that each may lead to.
FROM_WITHIN = {
    'kill': {137},
    'kill-in-save': {137},
    'segfault': {139},
    'sigterm': {143},
    'suspend': {124},
    'full-disk': {1},
    'kill-launcher': {-9, 1, 137},
}
# Only the launches with one of these faults have --async_save true.
IN_A_BACKGROUND_SAVE = {
    'kill-in-background-save': {137},
    'sigterm-in-background-save': {143},
    'full-disk-in-background-save': {1},
}
FROM_WITHIN.update(IN_A_BACKGROUND_SAVE)
# A node that sees the store go before it sees its own signal exits with 1.
TO_EVERY_PROCESS = {'SIGTERM': {143}, 'SIGKILL': {-9}, 'SIGINT': {130, 1}, 'SIGHUP': {129, 1}}
EXIT_CODES = {**FROM_WITHIN, **TO_EVERY_PROCESS, None: {0}}
# Faults that do not end a launch, and how often each happens.
SURVIVABLE = {'pause': 15, 'second copy': 14, 'corrupt checkpoint': 15}


def seeded_launches(rng):
    """Yield, for each launch, the fault that ends it, its step and rank, and the launch's survivable faults."""
    kinds = [*FROM_WITHIN, *TO_EVERY_PROCESS, 'kill', 'kill-in-save', 'sigterm', 'SIGTERM', 'SIGKILL']
    rng.shuffle(kinds)
    others = {name: rng.sample(range(len(kinds)), count) for name, count in SURVIVABLE.items()}
    for index, kind in enumerate(kinds):
        step = 14 * index + rng.randint(12, 15)
        if kind in ('kill-in-save', 'full-disk', *IN_A_BACKGROUND_SAVE):
            step = step // SAVE_STEPS * SAVE_STEPS
        yield kind, step, rng.randrange(2), [name for name in SURVIVABLE if index in others[name]]
    yield None, STEPS, 0, []


def launches_with_background_saves():
    """Yield the launches of the short form, in the format of `seeded_launches`."""
    for index, kind in enumerate(IN_A_BACKGROUND_SAVE):
        yield kind, 3 * SAVE_STEPS * (index + 1), 0, []
    yield None, 10 * SAVE_STEPS, 0, []


def signal_every_process(out, number):
    for process in processes_with('JOB', out):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def holding(holds):
    wait_until((holds / 'held').exists, 400)
    yield
    (holds / 'held').unlink()


def pause(out, rng):
    signal_every_process(out, signal.SIGSTOP)
    time.sleep(rng.choice([0.5, 3, 12, HANG_SECONDS + 5]))
    signal_every_process(out, signal.SIGCONT)


def intact_checkpoints(out):
    markers = {path: completion.marker(path) or {} for path in out.glob('*/checkpoint-*')}
    intact = (path for path, marker in markers.items() if marker.get('complete') and not marker.get(checksums.DAMAGED))
    return sorted(intact, key=completion.step_of)


def corrupt(checkpoint, rng):
    shard = rng.choice(sorted(checkpoint.glob('iter_*/*.distcp')))
    content = bytearray(shard.read_bytes())
    if checksums.KEY not in completion.marker(checkpoint):  # the job died before it had them
        del content[len(content) // 2 :]
    elif rng.random() < 0.5:
        content = bytes(len(content))
    else:
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    shard.write_bytes(content)


@needs_mounts
def test_sixty_three_faults_change_nothing(sft, tmp_path):
    rng = random.Random(7)
    assert survive(list(seeded_launches(rng)), sft, tmp_path, rng) == 63


@needs_mounts
def test_faults_in_background_saves_change_nothing(sft, tmp_path):
    assert survive(list(launches_with_background_saves()), sft, tmp_path, random.Random(7)) == 3


def survive(launches, sft, tmp_path, rng):
    """Run the launches, and assert that they end as an uninterrupted job does. Return the number of faults."""
    _, last_step, _, _ = launches[-1]
    disk = tmp_path / 'disk'
    holds = tmp_path / 'holds'
    mount_privately(disk, '-t', 'tmpfs', '-o', 'size=96m', 'tmpfs')
    holds.mkdir()
    flags = {**sft, **RESUMABLE, 'train_iters': last_step, 'save_steps': SAVE_STEPS, 'save_total_limit': 2}
    flags.update(micro_batch_size=1, global_batch_size=2)
    flags.update(train_dataloader_shuffle=True, lr_decay_style='cosine', add_version=True)
    flags['megatron_extra_kwargs'] = '{"hidden_dropout": 0.1}'  # so that the random state matters
    flags['external_plugins'] = ROOT / 'tests/harness/fault_plugin.py'
    env = {'SWIFT_GUARD_RESUME': 'auto', 'SWIFT_GUARD_HANG_TIMEOUT': HANG_SECONDS, 'BALLAST': disk / 'ballast'}
    train(flags, tmp_path / 'uninterrupted', nodes=2, timeout=1800).job.succeeded()

    out = disk / 'out'
    expected_start = []
    fault_counts = Counter()
    wrong_exits = []
    for kind, step, rank, others in launches:
        # The job waits in these steps, so that the test can act on it from outside.
        if kind in TO_EVERY_PROCESS:
            (holds / f'hold-{step}').touch()
        if 'pause' in others:
            (holds / f'hold-{step - 3}').touch()
        if 'second copy' in others:
            (holds / f'hold-{step - 4}').touch()
        fault = f'{kind},{step},{rank}' if kind in FROM_WITHIN else ''
        launch_flags = {**flags, 'output_dir': out, 'async_save': kind in IN_A_BACKGROUND_SAVE}
        nodes = launch(launch_flags, {**env, 'FAULT': fault, 'HOLDS': holds}, nodes=2)
        if 'second copy' in others:
            with holding(holds):
                second = train(flags, out, env=env, import_path=[disk])  # forked where the disk is mounted
                assert 'Another job is running' in second.job.errors[0]
        if 'pause' in others:
            with holding(holds):
                pass
            pause(out, rng)
        if kind in TO_EVERY_PROCESS:
            with holding(holds):
                signal_every_process(out, signal.Signals[kind])
        nodes.wait()
        print(f'{", ".join([*others, str(kind)])} in step {step}: exit codes {nodes.exit_codes}', flush=True)
        if not set(nodes.exit_codes) <= EXIT_CODES[kind]:
            wrong_exits.append((kind, nodes.exit_codes, nodes.output[-4000:]))
        assert re.findall(r'Resuming from .*checkpoint-(\d+)\.', nodes.output) == expected_start, nodes.output[-8000:]
        wait_until(lambda: not processes_with('JOB', out), 30)
        (disk / 'ballast').unlink(missing_ok=True)
        stopped = re.findall(r'Stopped by SIGTERM after step (\d+)', nodes.log(0))
        assert bool(stopped) == (kind in ('sigterm', 'SIGTERM', 'sigterm-in-background-save'))
        expected_start = stopped or [str((step - 1) // SAVE_STEPS * SAVE_STEPS)]
        if 'corrupt checkpoint' in others:
            *_, earlier, newest = intact_checkpoints(out)
            assert [str(completion.step_of(newest))] == expected_start
            corrupt(newest, rng)
            expected_start = [str(completion.step_of(earlier))]
        fault_counts.update(filter(None, [kind, *others]))

    (interrupted,) = out.iterdir()
    (uninterrupted,) = (tmp_path / 'uninterrupted').iterdir()
    assert logged_steps(interrupted)[-1]['iteration'] == f'{last_step}/{last_step}'
    assert logged_steps(interrupted)[-1]['loss'] == logged_steps(uninterrupted)[-1]['loss']
    weights = [
        Path(run, f'checkpoint-{last_step}/model.safetensors').read_bytes() for run in (interrupted, uninterrupted)
    ]
    assert weights[0] == weights[1]
    assert [completion.why_not_resumable(path) for path in intact_checkpoints(out)] == [None, None]
    assert not wrong_exits
    return fault_counts.total()


def measure_memory():
    """Make the rank return its own and its watchdog's resident bytes, after the warm-up and at the end."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    step = BaseMegatronTrainer.train_step
    readings = []

    def step_and_measure(trainer, batches):
        if trainer.state.iteration in (200, HEALTHY_STEPS - 1):
            watchdog = min(psutil.Process().children(), key=psutil.Process.create_time)
            readings.append([process.memory_info().rss for process in (psutil.Process(), watchdog)])
        return step(trainer, batches)

    count_as_upstream(__file__)
    BaseMegatronTrainer.train_step = step_and_measure
    return lambda: readings


def test_a_healthy_job_raises_no_alarm_and_does_not_grow(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'train_iters': HEALTHY_STEPS, 'save_steps': 100, 'split_dataset_ratio': 0.2}
    flags.update(tensor_model_parallel_size=2, pipeline_model_parallel_size=2, logging_steps=50)
    run = start(flags, tmp_path, measure_memory, ranks=4, nodes=2, env={'SWIFT_GUARD_HANG_TIMEOUT': 60})
    run.job.wait(timeout=3600).succeeded()
    assert report.newest(tmp_path) is None
    assert 'No progress' not in run.job.output
    growth = [[(new - old) / 2**20 for old, new in zip(*readings, strict=True)] for readings in run.job.results]
    ranks, watchdogs = zip(*growth, strict=True)
    print(f'Growth from step 200 on, at most: {max(ranks):.1f} MiB per rank, {max(watchdogs):.1f} MiB per watchdog')
    assert max(ranks) < 10
    assert max(watchdogs) < 1
