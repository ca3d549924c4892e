"""On SIGTERM, all ranks save the same step and exit, and a resume continues exactly."""

import os
import signal
import subprocess
import time

import pytest

from swift_guard.run import report
from tests.harm import habits
from tests.harness import faults, long
from tests.harness.mounts import needs_mounts
from tests.harness.training import PRECOMPUTED, logged_steps, resume_flags, train, without

LONG = {'train_iters': 400, 'save_steps': 1000}


def terminate_with_workers():
    """Send SIGTERM to this rank and its workers from outside, as Slurm does. Each rank leads a process group."""
    subprocess.run(['bash', '-c', f'kill -TERM -- -{os.getpid()}'], start_new_session=True, check=True)
    time.sleep(1)


def test_unpatched_ms_swift_saves_nothing(resumable, tmp_path):
    fault = faults.in_step(3, faults.be_terminated, rank=1)
    run = train({**resumable, **LONG}, tmp_path, fault, nodes=2, env=without('preemption'))
    assert run.job.exit_codes[1] == -signal.SIGTERM
    assert not list(tmp_path.glob('checkpoint-*'))


@pytest.mark.parametrize(
    'flags',
    [
        {'pipeline_model_parallel_size': 2, 'dataloader_num_workers': 1, 'dataloader_multiprocessing_context': 'fork'},
        long({'overlap_grad_reduce': True, 'overlap_param_gather': True}),
    ],
    ids=['pipeline-with-workers', 'overlapped'],
)
def test_one_ranks_sigterm_makes_all_save_the_same_step(resumable, tmp_path, flags):
    flags = {**resumable, **LONG, **flags, 'save_steps': 2}
    stopped = train(flags, tmp_path / 'stopped', faults.in_step(3, terminate_with_workers, rank=1), nodes=2)
    assert all('SystemExit: 143' in error for error in stopped.job.errors)
    step = len(logged_steps(stopped.output_dir))
    checkpoint = stopped.output_dir / f'checkpoint-{step}'
    assert (stopped.output_dir / 'last-checkpoint').resolve() == checkpoint
    assert report.newest(stopped.output_dir) is None

    short = {**flags, 'train_iters': step + 2}
    expected = train(short, tmp_path / 'uninterrupted', nodes=2).losses[step:]
    resumed = train(
        resume_flags(flags, checkpoint), tmp_path / 'resumed', faults.in_step(step + 3, faults.explode), nodes=2
    )
    assert [row['loss'] for row in logged_steps(resumed.output_dir)] == expected


def test_the_save_leaves_the_merged_copy_out(sft, tmp_path):
    flags = {**sft, **LONG, 'tuner_type': 'lora', 'global_batch_size': 2}
    assert 'SystemExit: 143' in train(flags, tmp_path, faults.in_step(2, faults.be_terminated)).job.errors[0]
    assert [(path / 'adapter_model.safetensors').exists() for path in tmp_path.glob('checkpoint-*')] == [True]


def test_a_job_that_exceeds_the_grace_period_is_ended(resumable, tmp_path):
    setups = faults.in_step(2, faults.be_terminated), faults.in_step(2, faults.spin, rank=1)
    run = train(resumable, tmp_path, *setups, nodes=2, env={'SWIFT_GUARD_GRACE': 2})
    assert all(run.job.exit_codes)
    diagnosis = report.newest(tmp_path)['verdict']
    assert diagnosis.startswith('No checkpoint within the grace period of 2 s')
    assert 'is in spin()' in diagnosis


@pytest.mark.parametrize('packing', [False, long(True)])
def test_a_streams_workers_outlast_the_signal(resumable, tmp_path, packing):
    workers = {'streaming': True, 'dataloader_num_workers': 1, 'dataloader_multiprocessing_context': 'fork'}
    flags = {**resumable, **LONG, **workers, 'packing': packing, 'micro_batch_size': 1}
    (error,) = train(flags, tmp_path, faults.in_step(3, terminate_with_workers)).job.errors
    assert 'SystemExit: 143' in error
    assert (tmp_path / 'last-checkpoint').exists()


@needs_mounts
def test_the_signal_needs_no_room_on_a_disk(resumable, tmp_path):
    setups = habits.fill_the_temporary_folder, faults.in_step(3, faults.be_terminated)
    (error,) = train({**resumable, **LONG}, tmp_path / 'out', *setups, env={'OUTPUT_DIR': tmp_path / 'out'}).job.errors
    assert 'SystemExit: 143' in error


def terminate_in_the_references_second_step():
    from swift_guard.speed.reference import precompute

    ask = precompute._run_reference
    calls = []

    def ask_and_count(*args):
        calls.append(1)
        if len(calls) == 2 and os.environ['RANK'] == '1':
            faults.be_terminated()
        return ask(*args)

    precompute._run_reference = ask_and_count


def test_a_reference_that_is_being_precomputed_is_kept(dpo, tmp_path):
    stopped = train(dpo, tmp_path, terminate_in_the_references_second_step, nodes=2, env=PRECOMPUTED)
    assert all('SystemExit: 143' in error for error in stopped.job.errors)
    assert report.newest(tmp_path) is None
    assert '12 pairs computed, 8 reused' in train(dpo, tmp_path, nodes=2, env=PRECOMPUTED).job.succeeded().output
