"""What the benchmarks share: small models, starting a job, and measuring its time and memory.

A "contender" is one of the variants that a benchmark compares. A "setup" is a function that runs in each rank before
training. A setup may return a function, which is called after training to get the rank's result.
"""

import ctypes
import itertools
import os
import random
import re
import resource
import statistics
import string
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tests.harness import datasets, tiny_models
from tests.harness.probes import count_as_upstream
from tests.harness.ranks import Job, in_process
from tests.harness.training import BF16, EXACT, FP32, ON_GPU, megatron_main
from tests.harness.waiting import wait_until

Flags = dict[str, Any]

WARM_UP_STEPS = 2
MIB = 2**20
TINY_JOB_STEPS = 60
# What the chatml template adds to a question and its response. The tiny models have one token per byte.
TEMPLATE_TOKENS = 21


@cache
def on_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def rank_count() -> int:
    """Return the number of ranks for a job of several ranks: two, unless the machine has a single GPU."""
    import torch

    if on_gpu():
        return min(2, torch.cuda.device_count())
    return 2


# Models and data


def layer_sizes(width: int, layers: int) -> dict[str, int]:
    """Return the config values of a Qwen3 with this hidden size and number of layers."""
    return {
        'hidden_size': width,
        'intermediate_size': 3 * width,
        'num_hidden_layers': layers,
        'num_attention_heads': width // 64,
        'num_key_value_heads': width // 128,
        'head_dim': 64,
    }


def save_random_model(folder: Path, sizes: dict[str, Any]) -> Flags:
    """Save a Qwen3 with random bf16 weights, and return the flags that name it."""
    import transformers

    config = transformers.AutoConfig.for_model('qwen3', **{**tiny_models.TEXT_MODELS['qwen3'], **sizes})
    config.initializer_range = 0.02
    config.max_position_embeddings = 8192
    transformers.AutoModelForCausalLM.from_config(config, dtype='bfloat16').save_pretrained(folder)
    tiny_models.tokenizer().save_pretrained(folder)
    return {'model': folder, 'model_type': 'qwen3', 'template': 'chatml'}


def tiny_job(folder: Path) -> Flags:
    """Save the tests' tiny Qwen3 and a small dataset, and return the flags of an SFT job on them."""
    in_process(tiny_models.build, 'qwen3', folder / 'model')
    return {
        **EXACT,
        'model': folder / 'model',
        'model_type': 'qwen3',
        'template': 'chatml',
        'train_iters': TINY_JOB_STEPS,
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', datasets.chat_rows(64)),
    }


def random_letters(rng: random.Random, count: int) -> str:
    return ''.join(rng.choices(string.ascii_lowercase, k=count))


def random_pair(rng: random.Random, question_length: int, response_length: int) -> dict[str, object]:
    """Return a preference pair whose texts have these numbers of letters."""
    messages = [
        {'role': 'user', 'content': random_letters(rng, question_length)},
        {'role': 'assistant', 'content': random_letters(rng, response_length)},
    ]
    return {'messages': messages, 'rejected_response': random_letters(rng, response_length)}


# Time and memory


@dataclass
class Measured:
    """The time and the memory of one contender."""

    seconds: float  # of one step
    resident: int  # bytes in use between steps
    peak: int  # bytes in use at the peak of a step


class _StepEnd(NamedTuple):
    """The readings that are taken after an optimizer step."""

    ended: float  # the time at which the step was over
    resumed: float  # the time at which the next step began, after measuring and waiting
    resident: int
    peak: int


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [('fields', ctypes.c_size_t * 10)]


@dataclass
class Turns:
    """Makes contenders that run side by side take one step each in turn, so a slow minute affects them all alike."""

    folder: Path  # a contender creates a file here after each step
    position: int  # this contender's place in the order, from 0
    contenders: int
    steps: int
    # The contenders run each step at the same time on one core, and count their CPU time. The kernel then switches
    # between them every few milliseconds. This is for jobs of one CPU rank.
    on_one_core: bool = False

    def after_step(self, step: int) -> None:
        """Record that this contender has finished the step, and wait until it is its turn again."""
        self._file(step, self.position).touch()
        if self.on_one_core:
            self._keep_busy_until_all_finish(step)
            return
        if step >= self.steps:
            return
        # The contenders before this one must finish the next step. The others must finish this step.
        awaited = [self._file(step + 1, other) for other in range(self.position)]
        awaited += [self._file(step, other) for other in range(self.position, self.contenders)]
        wait_until(lambda: all(file.exists() for file in awaited), 600)

    def _keep_busy_until_all_finish(self, step: int) -> None:
        """Multiply matrices while waiting. A slower contender would otherwise get the core's caches to itself."""
        import torch

        matrix = torch.ones(1024, 1024)
        deadline = time.monotonic() + 600
        while not all(self._file(step, other).exists() for other in range(self.contenders)):
            if time.monotonic() > deadline:
                raise TimeoutError(f'Another contender has not finished step {step}.')
            torch.mm(matrix, matrix)

    def _file(self, step: int, position: int) -> Path:
        return self.folder / f'turn-{step}-{position}'


def cpu_seconds() -> float:
    """Return the CPU time of this process and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _process_status_bytes(field: str) -> int:
    kibibytes = re.findall(rf'{field}:\s+(\d+)', Path('/proc/self/status').read_text())[0]
    return 1024 * int(kibibytes)


def _read_memory_and_reset_peak(trim: bool) -> tuple[int, int]:
    """Return the bytes in use now, and the peak since the last call."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
        resident = torch.cuda.memory_allocated()
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return resident, peak
    if trim:
        ctypes.CDLL(None).malloc_trim(0)  # gives freed memory back to the kernel
    resident = _process_status_bytes('VmRSS')
    peak = _process_status_bytes('VmHWM')
    Path('/proc/self/clear_refs').write_text('5')  # resets VmHWM
    return resident, peak


def _allocated_bytes() -> int:
    """Return the bytes that tensors and all other objects use. On a GPU, return the peak so far.

    Resident memory would also count what the allocator has kept from earlier steps.
    """
    import torch

    if on_gpu():
        return torch.cuda.max_memory_allocated()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    fields = mallinfo().fields
    mapped = fields[4]  # hblkhd
    from_the_heap = fields[7]  # uordblks
    return mapped + from_the_heap


def measure_steps(
    skip: int = WARM_UP_STEPS,
    trim: bool = True,
    turns: Turns | None = None,
    average: Callable[[list[float]], float] = statistics.median,
) -> Callable[[], Measured]:
    """Set up a job of one rank to report the medians over its steps, without the first `skip` steps.

    A step lasts from one optimizer step to the next, so it includes everything that the trainer does in between.
    If the steps differ in size, pass the mean as the `average` of their times.
    """
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch.set_num_threads(min(8, os.cpu_count() or 1))
    step_ends: list[_StepEnd] = []

    def after_optimizer_step(*_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ended = time.perf_counter()
        resident, peak = _read_memory_and_reset_peak(trim)
        if turns:
            turns.after_step(len(step_ends) + 1)
        step_ends.append(_StepEnd(ended, time.perf_counter(), resident, peak))

    def result() -> Measured:
        seconds = [step.ended - previous.resumed for previous, step in itertools.pairwise(step_ends[skip - 1 :])]
        resident = statistics.median(step.resident for step in step_ends[skip:])
        peak = statistics.median(step.peak for step in step_ends[skip:])
        return Measured(average(seconds), int(resident), int(peak))

    register_optimizer_step_post_hook(after_optimizer_step)
    return result


def measure_ranks(turns: Turns, skip: int) -> Callable[[], Measured]:
    """Set up a job of several ranks to report its mean step, without the first `skip` steps.

    This is for steps that differ in size. A step lasts until every rank has ended it, and each rank gets one core.
    The peak memory is the peak over all steps. On a CPU it is read as each backward pass begins.
    """
    import torch
    import torch.distributed as dist
    from megatron.core.pipeline_parallel import schedules
    from swift.megatron.trainers.base import BaseMegatronTrainer

    if not on_gpu():
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[int(os.environ['RANK']) % len(cores)]])
    run_train_step = BaseMegatronTrainer.run_train_step
    backward_step = schedules.backward_step
    step_seconds = []
    allocated = []
    clock = time.process_time if turns.on_one_core else time.perf_counter

    def timed_step(*args: Any) -> Any:
        dist.barrier()
        start = clock()
        result = run_train_step(*args)
        dist.barrier()
        if on_gpu():
            torch.cuda.synchronize()
        step_seconds.append(clock() - start)
        turns.after_step(len(step_seconds))
        return result

    def read_memory_and_run_backward(*args: Any, **kwargs: Any) -> Any:
        allocated.append(_allocated_bytes())
        return backward_step(*args, **kwargs)

    count_as_upstream(__file__)
    BaseMegatronTrainer.run_train_step = timed_step
    schedules.backward_step = read_memory_and_run_backward
    return lambda: Measured(statistics.mean(step_seconds[skip:]), min(allocated), max(*allocated, _allocated_bytes()))


# Running jobs


def never_save() -> None:
    """Set up a job to save no checkpoint."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    BaseMegatronTrainer.save_checkpoint = lambda self: None


def start_megatron(flags: Flags, folder: Path, env: dict[str, str], setup: Any = measure_steps, ranks: int = 1) -> Job:
    """Start a job with upstream's default loss, in bf16 on a GPU and in fp32 on a CPU."""
    precision = FP32
    if on_gpu():
        precision = BF16
        env = {**ON_GPU, **env}
    flags = {**EXACT, **precision, 'cross_entropy_loss_fusion': None, 'lr': 1e-5, **flags, 'output_dir': folder / 'out'}
    return Job(megatron_main, flags, setup, never_save, env=env, ranks=ranks)


def result_of(job: Job, timeout: int = 1800) -> Any:
    """Wait for the job, and return the result of rank 0."""
    return job.wait(timeout=timeout).succeeded().results[0]


def run_megatron(flags: Flags, folder: Path, env: dict[str, str], setup: Any = measure_steps) -> Any:
    """Run a job on one rank, and return what its setup reports."""
    return result_of(start_megatron(flags, folder, env, setup))


def run_in_turns(
    contenders: dict[str, tuple[Flags, dict[str, str]]],
    folder: Path,
    skip: int,
    others: int = 0,
    on_one_core: bool = False,
) -> dict[str, Measured]:
    """Train the contenders side by side, one step each in turn. Each contender is its flags and its environment.

    Return each contender's mean step, and the memory of the rank that used most. `others` is the number of further
    contenders that the caller has started, and that take their turns last.
    """
    jobs = {}
    for position, (name, (flags, env)) in enumerate(contenders.items()):
        turns = Turns(folder, position, len(contenders) + others, flags['train_iters'], on_one_core)
        setup = partial(measure_ranks, turns, skip)
        jobs[name] = start_megatron(flags, folder / name, env, setup, ranks=1 if on_one_core else rank_count())
    results = {}
    for name, job in jobs.items():
        by_rank = job.wait(timeout=3600).succeeded().results
        resident = max(rank.resident for rank in by_rank)
        peak = max(rank.peak for rank in by_rank)
        results[name] = Measured(by_rank[0].seconds, resident, peak)
    return results
