"""Setups for `train` that slow one rank."""

import os
import time
from functools import partial


def _stretched(function, factor):
    """Return the function, made `factor` times as slow. The extra time keeps the core busy, as on a slow device."""

    def call(*args, **kwargs):
        start, result = time.perf_counter(), function(*args, **kwargs)
        end = start + factor * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return result

    return call


def _slow_the_passes(rank, factor):
    from megatron.core.pipeline_parallel import schedules
    from swift.megatron.trainers import MegatronTrainer

    if int(os.environ['RANK']) == rank:
        MegatronTrainer.forward_step = _stretched(MegatronTrainer.forward_step, factor)
        schedules.custom_backward = _stretched(schedules.custom_backward, factor)


def device(rank, factor):
    """Return a setup that makes this rank's forward and backward passes `factor` times as slow."""
    return partial(_slow_the_passes, rank, factor)


def _slow_the_collator(rank, seconds):
    from swift.template import Template

    collate = Template.data_collator
    if int(os.environ['RANK']) == rank:
        Template.data_collator = lambda *args, **kwargs: time.sleep(seconds) or collate(*args, **kwargs)


def loader(rank, seconds):
    """Return a setup that adds this many seconds to each batch of this rank's data loader."""
    return partial(_slow_the_collator, rank, seconds)
