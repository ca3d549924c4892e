"""Setups for `train` that make one rank misbehave in the middle of a step. They work as external plugins too."""

import ctypes
import os
import signal
import time
from functools import partial

from tests.harness.probes import count_as_upstream
from tests.harness.ranks import Job
from tests.harness.training import Run, megatron_main


def segfault():
    ctypes.string_at(0)


def explode():
    raise ValueError('a made-up fault')


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def be_suspended():
    os.kill(os.getpid(), signal.SIGSTOP)


def be_terminated():
    os.kill(os.getpid(), signal.SIGTERM)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(1000)


def spin():
    while True:
        pass


def read_slowly(seconds):
    for _ in range(2 * seconds):
        with open('/dev/zero', 'rb') as file:
            file.read(1 << 20)
        time.sleep(0.5)


def _install(action, rank, step):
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
    """On rank 0, after the Megatron weights and the tracker file, and before the safetensors."""
    return partial(_install_in_save, action, step)


def start(flags, output_dir, *setups, **job_options):
    """`train` without the wait."""
    return Run(Job(megatron_main, {**flags, 'output_dir': output_dir}, *setups, **job_options), output_dir)
