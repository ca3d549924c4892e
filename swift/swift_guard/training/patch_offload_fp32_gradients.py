"""offload-fp32-gradients: update the fp32 weights that stay on the device when the optimizer is partly offloaded.

Upstream: with the precision-aware optimizer, Megatron stores a weight's gradient in `decoupled_grad`, and not in
`grad`. `HybridDeviceOptimizer._set_sub_optimizer_grads` passes it on to each copy that the optimizer has made of a
weight: a copy on the host, or an fp32 copy on the device.

Problem: an fp32 weight that stays on the device needs no copy, so nothing sets its `grad`. The device's optimizer skips
the weight, which keeps its initial value for the entire run. There is no warning.

Fix: set `grad` from `decoupled_grad` on those weights too.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, Versions, WrongResult
from swift_guard.upstream import Optimizer, Original

_OPTIMIZER = 'megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer'

PATCH = Patch(
    group='results',
    fault='With `--use_precision_aware_optimizer` and an `--optimizer_offload_fraction` below 1, fp32 weights that '
    'stay on the device are never updated.',
    retire_when="Megatron's offloading optimizer passes on the gradients of these weights.",
    changes_numbers='With partial offload, fp32 weights on the device are updated.',
    versions=Versions('megatron-core', '0.15', '0.21'),
    fault_in={_OPTIMIZER: '_set_sub_optimizer_grads'},
)


@PATCH.wraps(f'{_OPTIMIZER}._set_sub_optimizer_grads')
def set_gradients_on_device(original: Original[None], self: Optimizer) -> None:
    """Give a gradient to each weight that the device's optimizer updates directly."""
    original(self)
    if not self.gpu_optimizer:  # Everything is offloaded.
        return
    for group in self.gpu_optimizer.param_groups:
        for weight in group['params']:
            if not hasattr(weight, 'decoupled_grad'):
                continue
            if weight.decoupled_grad is None:
                weight.grad = None
            else:
                weight.grad = weight.decoupled_grad.to(weight.dtype)


# These models ask Megatron to keep some weights in fp32. In all others, a 16-bit job casts every weight.
_KEEP_WEIGHTS_IN_FP32 = {'deepseek_v4', 'deepseek_v41', 'glm5_next'}


def _describe_partial_offload(job: JobFacts) -> str | None:
    if not job['optimizer_cpu_offload'] or not job['use_precision_aware_optimizer'] or job.is_export:
        return None
    fraction = job['optimizer_offload_fraction']
    if fraction is None or fraction >= 1:
        return None
    return f'The job has the precision-aware optimizer and --optimizer_offload_fraction {fraction:g}.'


@PATCH.detects(
    WrongResult(
        topic=Topic.OFFLOADING,
        when='An fp32 job with `--use_precision_aware_optimizer` and an `--optimizer_offload_fraction` below 1',
        consequence='The weights that stay on the device are never updated.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the updates of this job's weights on the device",
    )
)
def device_weights_never_updated(job: JobFacts) -> str | None:
    offload = _describe_partial_offload(job)
    if offload is None or job.is_16_bit:
        return None
    return f'{offload} It trains in fp32.'


@PATCH.detects(
    WrongResult(
        topic=Topic.OFFLOADING,
        when='A bf16 or fp16 job with `--use_precision_aware_optimizer` and an `--optimizer_offload_fraction` below 1, '
        'whose model keeps some weights in fp32',
        consequence='The fp32 weights that stay on the device are never updated.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the updates of this job's fp32 weights on the device",
    )
)
def fp32_weights_never_updated(job: JobFacts) -> Possibly | None:
    offload = _describe_partial_offload(job)
    if offload is None or not job.is_16_bit or job.is_lora or job.model.family not in _KEEP_WEIGHTS_IN_FP32:
        return None
    return Possibly(f"{offload} This applies only if its Megatron keeps some of this model's weights in fp32.")
