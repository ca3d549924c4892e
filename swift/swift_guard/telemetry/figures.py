"""What is added to a logged step."""

import re

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.common.arithmetic import Arithmetic
from swift_guard.device import device_module, device_type, local_rank
from swift_guard.telemetry.meter import EVALUATION, SAVE, Counts, Meter
from swift_guard.upstream import Arguments, Json, Trainer

# Dense 16-bit TFLOP/s, by the first pattern that fits the device's name.
PEAKS = {'H200 NVL|H100 NVL': 835, 'H[18]00 PCIe': 756, 'H200|H[18]00': 989, 'H20': 148, 'A[18]00': 312, 'L40S': 362}


def peak_tflops(args: Arguments) -> float:
    """0 where it is unknown."""
    if settings.PEAK_TFLOPS.get() or device_type() != 'cuda' or not (args.bf16 or args.fp16):
        return settings.PEAK_TFLOPS.get()
    return peak_of(device_module().get_device_name(local_rank()))


def peak_of(device: str) -> float:
    fits = (peak for name, peak in PEAKS.items() if re.search(rf'\b({name})\b', device))
    return 0 if 'MIG' in device else next(fits, 0)


def operations(model: Arithmetic, counts: Counts, args: Arguments, *, lean: bool, reference: bool) -> float:
    """Those that training needs: none for padding or recomputation, and no gradient for frozen weights."""
    weights = (model.dense + model.experts) * counts.tokens + model.head * (
        counts.supervised if lean else counts.tokens
    )
    attention = counts.attention + model.recurrence * counts.tokens
    return (3 if args.tuner_type == 'full' else 2) * weights + 3 * attention + reference * (weights + attention)


def _of_the_tokens(trainer: Trainer, model: Arithmetic, whole: Counts, seconds: float, runs_reference: bool) -> Json:
    args, has_a_head = trainer.args, trainer.args.task_type == 'causal_lm'
    found: Json = {'tokens': int(whole.tokens), 'tokens_per_second': round(whole.tokens / seconds, 1)}
    if has_a_head:
        found['supervised_share'] = round(whole.supervised / whole.tokens, 6)
    found['padding_share'] = round(1 - whole.tokens / whole.positions, 6)
    if model.complete:
        lean = has_a_head and settings.LEAN_HEAD.get()
        rate = (
            operations(model, whole, args, lean=lean, reference=runs_reference) / seconds / identity.world_size() / 1e12
        )
        found['tflops_per_device'] = float(f'{rate:.4g}')
        if peak := peak_tflops(args):
            found['mfu'] = float(f'{rate / peak:.4g}')
    return found


def _still_to_come(every: int | None, step: int, last: int) -> int:
    """With this step's own, which follows its log, and the one that ends the run."""
    return 1 + ((last - 1) // every - (step - 1) // every if every else 0)


def of_the_log(trainer: Trainer, meter: Meter, replicas: list[Counts], *, runs_reference: bool) -> Json:
    """Compute the figures from each replica's counts since the last log. The first counts are this rank's."""
    args = trainer.args
    step = trainer.state.iteration
    steps = meter.steps - meter.steps_logged
    meter.steps_logged = meter.steps
    whole = Counts()
    for replica in replicas:
        whole.add(replica)
    found = {}
    if whole.tokens:
        found = _of_the_tokens(trainer, meter.model, whole, replicas[0].seconds, runs_reference)
    pauses = {SAVE: _still_to_come(args.save_steps, step, args.train_iters)}
    pauses[EVALUATION] = _still_to_come(args.eval_steps, step, args.train_iters)
    left = meter.seconds_for(max(0, args.train_iters - step), pauses)
    wait = max(replica.data_wait for replica in replicas) / steps
    return {**found, 'data_wait_seconds': round(wait, 4), 'eta_seconds': round(left, 1)}
