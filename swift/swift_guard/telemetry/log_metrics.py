"""Compute the metrics that the throughput patch adds to each logged step."""

import re

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.common import speed_options
from swift_guard.common.arithmetic import ModelFlops
from swift_guard.device import device_module, device_type, local_rank
from swift_guard.telemetry.meter import EVALUATION, SAVE, Counts, Meter
from swift_guard.upstream import Arguments, Json, Trainer

# The peak TFLOP/s of dense 16-bit matrix products. The first pattern that matches the device's name is used.
PEAK_TFLOPS_BY_DEVICE = {
    'H200 NVL|H100 NVL': 835,
    'H[18]00 PCIe': 756,
    'H200|H[18]00': 989,
    'H20': 148,
    'A[18]00': 312,
    'L40S': 362,
}


def peak_tflops(args: Arguments) -> float:
    """Return the peak TFLOP/s of this rank's device in the job's precision, or 0 if that is unknown."""
    configured = settings.PEAK_TFLOPS.get()
    if configured:
        return configured
    if device_type() == 'cuda' and (args.bf16 or args.fp16):
        return peak_tflops_by_name(device_module().get_device_name(local_rank()))
    return 0


def peak_tflops_by_name(device_name: str) -> float:
    """Return a device's peak TFLOP/s in 16-bit precision, or 0 if the device is unknown."""
    if 'MIG' in device_name:  # a MIG instance is only a part of the named GPU
        return 0
    for pattern, peak in PEAK_TFLOPS_BY_DEVICE.items():
        if re.search(rf'\b({pattern})\b', device_name):
            return peak
    return 0


def training_flops(
    model: ModelFlops, counts: Counts, args: Arguments, *, chunked_loss: bool, runs_reference: bool
) -> float:
    """Return the FLOPs that training on these tokens needs. Padding, recomputation and shared work do not count."""
    head_tokens = counts.supervised if chunked_loss else counts.tokens
    weight_flops = (model.dense + model.experts) * counts.tokens + model.head * head_tokens
    weight_flops -= model.shareable * counts.shared
    if not chunked_loss:
        weight_flops -= model.shareable_head * counts.shared
    attention_flops = counts.attention + model.linear_attention * counts.tokens

    # A backward pass costs two forward passes. With frozen weights it costs one, as they need no gradient.
    weight_passes = 3 if args.tuner_type == 'full' else 2
    flops = weight_passes * weight_flops + 3 * attention_flops
    if runs_reference:
        flops += weight_flops + attention_flops
    return flops


def _token_metrics(args: Arguments, model: ModelFlops, total: Counts, seconds: float, runs_reference: bool) -> Json:
    """Return the token counts, the throughput and the MFU. `total` is the sum over all replicas."""
    predicts_tokens = args.task_type == 'causal_lm'
    metrics: Json = {'tokens': int(total.tokens), 'tokens_per_second': round(total.tokens / seconds, 1)}
    if predicts_tokens:
        metrics['supervised_share'] = round(total.supervised / total.tokens, 6)
    metrics['padding_share'] = round(1 - total.tokens / total.positions, 6)
    if args.padding_free:
        metrics['repeated_share'] = round(total.repeated / total.tokens, 6)
    if not model.complete:
        return metrics

    chunked_loss = predicts_tokens and not speed_options.why_off(settings.LEAN_HEAD)
    flops = training_flops(model, total, args, chunked_loss=chunked_loss, runs_reference=runs_reference)
    tflops_per_device = flops / seconds / identity.world_size() / 1e12
    metrics['tflops_per_device'] = float(f'{tflops_per_device:.4g}')
    peak = peak_tflops(args)
    if peak:
        metrics['mfu'] = float(f'{tflops_per_device / peak:.4g}')
    return metrics


def _count_remaining_pauses(interval: int | None, step: int, last_step: int) -> int:
    """Count the saves or evaluations that are still to come, if one happens every `interval` steps.

    The count includes one that is due at this step, because that follows the log. It also includes the final one.
    """
    if not interval:
        return 1
    return 1 + (last_step - 1) // interval - (step - 1) // interval


def compute(trainer: Trainer, meter: Meter, replicas: list[Counts], *, runs_reference: bool) -> Json:
    """Return the throughput, the wait for data and the time left, to be added to a logged step.

    `replicas` holds each data-parallel replica's counts since the last log, with this rank's counts first.
    """
    args = trainer.args
    step = trainer.state.iteration
    steps_since_log = meter.steps_done - meter.steps_logged
    meter.steps_logged = meter.steps_done

    total = Counts()
    for replica in replicas:
        total.add(replica)
    metrics = {}
    if total.tokens:
        metrics = _token_metrics(args, meter.model, total, replicas[0].seconds, runs_reference)

    remaining_pauses = {
        SAVE: _count_remaining_pauses(args.save_steps, step, args.train_iters),
        EVALUATION: _count_remaining_pauses(args.eval_steps, step, args.train_iters),
    }
    remaining_seconds = meter.estimate_seconds(max(0, args.train_iters - step), remaining_pauses)
    longest_data_wait = max(replica.data_wait for replica in replicas)
    metrics['data_wait_seconds'] = round(longest_data_wait / steps_since_log, 4)
    metrics['eta_seconds'] = round(remaining_seconds, 1)
    return metrics
