"""Setups for `train` that make one rank misbehave in the middle of a step. They work as external plugins too."""

import ctypes
import os
import signal
import threading
import time
from functools import partial

from tests.harness.probes import count_as_upstream
from tests.harness.ranks import Job
from tests.harness.training import Run, megatron_main


def segfault():
    """Crash this process with SIGSEGV."""
    ctypes.string_at(0)


def explode():
    """Raise a ValueError."""
    raise ValueError('a made-up fault')


def run_out_of_memory():
    """Raise the error of a full GPU."""
    import torch

    raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB.')


def be_killed():
    """Send SIGKILL to this process."""
    os.kill(os.getpid(), signal.SIGKILL)


def be_suspended():
    """Send SIGSTOP to this process."""
    os.kill(os.getpid(), signal.SIGSTOP)


def be_terminated():
    """Send SIGTERM to this process."""
    os.kill(os.getpid(), signal.SIGTERM)


def hold_the_gil():
    """Hang in native code, so that no other Python thread can run."""
    while True:
        ctypes.PyDLL(None).sleep(1000)


def spin():
    """Hang in a Python loop."""
    while True:
        pass


def read_slowly(seconds):
    """Read a little from a file every half second, as a slow but healthy job would."""
    for _ in range(2 * seconds):
        with open('/dev/zero', 'rb') as file:
            file.read(1 << 20)
        time.sleep(0.5)


def _install(action, rank, step):
    """Make the trainer call `action` once, after it has fetched the first batch of this step."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    get_batch, pending = BaseMegatronTrainer.get_batch, [action]

    def get_batch_and_misbehave(trainer, *args):
        batch = get_batch(trainer, *args)
        if (
            pending
            and trainer.unwrapped_models[0].training
            and (int(os.environ['RANK']), trainer.state.iteration + 1) == (rank, step)
        ):
            pending.pop()()
        return batch

    count_as_upstream(__file__)
    BaseMegatronTrainer.get_batch = get_batch_and_misbehave


def in_step(step, action, rank=0):
    """Return a setup that calls `action` once on this rank, in this step. Steps count from 1."""
    return partial(_install, action, rank, step)


def _install_in_save(action, step):
    from mcore_bridge.utils import StreamingSafetensorSaver

    finalize = StreamingSafetensorSaver.finalize

    def misbehave_and_finalize(saver):
        if os.environ['RANK'] == '0' and saver.save_dir.endswith(f'checkpoint-{step}'):
            action()
        finalize(saver)

    StreamingSafetensorSaver.finalize = misbehave_and_finalize


def in_save(step, action):
    """Return a setup that calls `action` on rank 0 in the middle of this step's save.

    By then Megatron's weights and the tracker file are written, and the safetensors are not finished.
    """
    return partial(_install_in_save, action, step)


def _install_in_background_save(action, step, later_steps):
    from mcore_bridge.utils import StreamingSafetensorSaver
    from swift.megatron.trainers.base import BaseMegatronTrainer

    finalize = StreamingSafetensorSaver.finalize
    train_step = BaseMegatronTrainer.train_step
    has_gone_on = threading.Event()

    def note_step(trainer, batches):
        result = train_step(trainer, batches)
        if trainer.state.iteration + 1 >= step + later_steps:
            has_gone_on.set()
        return result

    def misbehave_and_finalize(saver):
        if os.environ['RANK'] == '0' and saver.save_dir.endswith(f'checkpoint-{step}'):
            assert threading.current_thread() is not threading.main_thread(), 'the save is in the foreground'
            has_gone_on.wait()
            action()
        finalize(saver)

    count_as_upstream(__file__)
    BaseMegatronTrainer.train_step = note_step
    StreamingSafetensorSaver.finalize = misbehave_and_finalize


def in_background_save(step, action, later_steps=1):
    """Return a setup that calls `action` in the thread that writes this step's safetensors, before its last shard.

    The thread first waits until training has gone on for `later_steps` more steps.
    """
    return partial(_install_in_background_save, action, step, later_steps)


def start(flags, output_dir, *setups, **job_options):
    """Start a job as `train` does, and return its `Run` without waiting for it."""
    return Run(Job(megatron_main, {**flags, 'output_dir': output_dir}, *setups, **job_options), output_dir)
