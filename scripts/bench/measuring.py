"""Time steps and weigh memory in the same way for every contender. Needs Linux and the test harness."""

import ctypes
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tests.harness.probes import count_as_upstream
from tests.harness.ranks import Job
from tests.harness.training import BF16, EXACT, FP32, ON_GPU, megatron_main
from tests.harness.waiting import wait_until

WARM_UP_STEPS = 2
MIB = 2**20


@cache
def on_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


@dataclass
class Measured:
    seconds: float  # the median step
    resident: int  # between steps
    peak: int


def _host_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf'{name}:\s+(\d+)', Path('/proc/self/status').read_text())[0])


def _memory_and_reset(trim: bool) -> tuple[int, int]:
    """Now, and at the peak since the last call."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
        sizes = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return sizes
    if trim:
        ctypes.CDLL(None).malloc_trim(0)
    sizes = _host_bytes('VmRSS'), _host_bytes('VmHWM')
    Path('/proc/self/clear_refs').write_text('5')
    return sizes


@dataclass
class Turns:
    """Contenders that live side by side step one at a time, so that a machine's slow minutes hit them alike."""

    folder: Path
    seat: int
    seats: int
    steps: int

    def after_step(self, step: int) -> None:
        (self.folder / f'turn-{step}-{self.seat}').touch()
        ahead = [f'turn-{step + (seat < self.seat)}-{seat}' for seat in range(self.seats)]
        if step < self.steps:
            wait_until(lambda: all((self.folder / name).exists() for name in ahead), 600)


def measure_steps(skip: int = WARM_UP_STEPS, trim: bool = True, turns: Turns | None = None) -> Callable[[], Measured]:
    """From one optimizer step to the next, so with everything that a trainer does in between."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch.set_num_threads(min(8, os.cpu_count() or 1))
    marks: list[tuple[float, float, int, int]] = []

    def mark(*_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ended, sizes = time.perf_counter(), _memory_and_reset(trim)
        if turns:
            turns.after_step(len(marks) + 1)
        marks.append((ended, time.perf_counter(), *sizes))

    def result() -> Measured:
        steps = [(now[0] - before[1], now[2], now[3]) for before, now in itertools.pairwise(marks[skip - 1 :])]
        seconds, resident, peak = map(statistics.median, zip(*steps, strict=True))
        return Measured(seconds, int(resident), int(peak))

    register_optimizer_step_post_hook(mark)
    return result


def _allocated() -> int:
    """Tensors and all else that is in use. Resident memory also has what the allocator keeps of earlier steps."""
    import torch

    if on_gpu():
        return torch.cuda.max_memory_allocated()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = _MallocInfo
    return (info := mallinfo()).fields[4] + info.fields[7]  # mapped, and from the heap


class _MallocInfo(ctypes.Structure):
    _fields_ = [('fields', ctypes.c_size_t * 10)]


def measure_ranks(turns: Turns, skip: int) -> Callable[[], Measured]:
    """For ranks with a core each and steps that differ: the mean step, until every rank has ended it.

    The peak is that of all steps. On a CPU it is read as each backward pass begins.
    """
    import torch
    import torch.distributed as dist
    from megatron.core.pipeline_parallel import schedules
    from swift.megatron.trainers.base import BaseMegatronTrainer

    cores = sorted(os.sched_getaffinity(0))
    if not on_gpu():
        os.sched_setaffinity(0, [cores[int(os.environ['RANK']) % len(cores)]])
    run, backward, steps, sizes = BaseMegatronTrainer.run_train_step, schedules.backward_step, [], []

    def timed(*args: Any) -> Any:
        dist.barrier()
        start, more = time.perf_counter(), run(*args)
        dist.barrier()
        if on_gpu():
            torch.cuda.synchronize()
        steps.append(time.perf_counter() - start)
        turns.after_step(len(steps))
        return more

    count_as_upstream(__file__)
    BaseMegatronTrainer.run_train_step = timed
    schedules.backward_step = lambda *args, **kwargs: sizes.append(_allocated()) or backward(*args, **kwargs)
    return lambda: Measured(statistics.mean(steps[skip:]), min(sizes), max(*sizes, _allocated()))


def never_save() -> None:
    from swift.megatron.trainers.base import BaseMegatronTrainer

    BaseMegatronTrainer.save_checkpoint = lambda self: None


def start_megatron(
    flags: dict[str, Any], folder: Path, env: dict[str, str], setup: Any = measure_steps, ranks: int = 1
) -> Job:
    """With upstream's default loss, in bf16 on a GPU and in fp32 on a CPU."""
    flags = {**EXACT, **(BF16 if on_gpu() else FP32), 'cross_entropy_loss_fusion': None, 'lr': 1e-5, **flags}
    env = {**ON_GPU, **env} if on_gpu() else env
    return Job(megatron_main, {**flags, 'output_dir': folder / 'out'}, setup, never_save, env=env, ranks=ranks)


def result_of(job: Job) -> Measured:
    return job.wait(timeout=1800).succeeded().results[0]


def megatron(*args: Any) -> Measured:
    return result_of(start_megatron(*args))


def save_random_model(folder: Path, sizes: dict[str, Any]) -> dict[str, Any]:
    import transformers

    from tests.harness import tiny_models

    config = transformers.AutoConfig.for_model('qwen3', **{**tiny_models.TEXT_MODELS['qwen3'], **sizes})
    config.initializer_range, config.max_position_embeddings = 0.02, 8192
    transformers.AutoModelForCausalLM.from_config(config, dtype='bfloat16').save_pretrained(folder)
    tiny_models.tokenizer().save_pretrained(folder)
    return {'model': folder, 'model_type': 'qwen3', 'template': 'chatml'}


def body(width: int, layers: int) -> dict[str, int]:
    heads = {'num_attention_heads': width // 64, 'num_key_value_heads': width // 128, 'head_dim': 64}
    return {'hidden_size': width, 'intermediate_size': 3 * width, 'num_hidden_layers': layers, **heads}
