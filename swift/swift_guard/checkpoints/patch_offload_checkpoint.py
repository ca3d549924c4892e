"""offload-checkpoint: load checkpoints correctly with `--optimizer_cpu_offload`.

Upstream: Megatron's `HybridDeviceOptimizer` copies the weights when it is created, and writes its copies back after
each step. ms-swift loads `--mcore_model` and `--mcore_adapter` after that. Megatron's
`_copy_model_params_to_main_params` should then refresh the master weights, but returns early for this optimizer.

Problem: the first step overwrites the loaded weights with the older copies, and there is no warning. Only a 16-bit job
with the precision-aware optimizer escapes that. A resume also crashes, with a KeyError in
`_update_fp32_params_by_new_state`.

Fix: refresh both the master weights and the optimizer's copies after loading, and prevent the crashes of a resume.
"""

from collections.abc import Iterator

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import offload_optimizer
from swift_guard.checkpoints.resume_facts import resume_with_optimizer, training_steps
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, events, swapped
from swift_guard.upstream import Optimizer, Original, Tensor, Tensors, mcore, torch

_DISTRIBUTED = 'megatron.core.optimizer.distrib_optimizer:DistributedOptimizer'
_HYBRID = 'megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer'

PATCH = Patch(
    group='results',
    fault='With `--optimizer_cpu_offload`, the first step overwrites weights loaded from `--mcore_model` or '
    '`--mcore_adapter` with older copies, and a resume crashes. A 16-bit job with the precision-aware optimizer is not '
    'affected.',
    report='https://github.com/NVIDIA/Megatron-LM/pull/5071',
    retire_when="megatron-core refreshes the offloading optimizer's copies whenever weights are loaded.",
    changes_numbers='With offload, the first step does not overwrite the loaded weights.',
    versions=Versions('megatron-core', '0.15', '0.21'),
    fault_in={_DISTRIBUTED: '_copy_model_params_to_main_params', _HYBRID: '_update_fp32_params_by_new_state'},
    swaps={_DISTRIBUTED: 'optimizer', 'megatron.core.optimizer.cpu_offloading:HybridDeviceOptimizer': 'state?'},
    needs={
        'megatron.core.optimizer': 'Adam',
        'megatron.core.optimizer.cpu_offloading:HybridDeviceOptimizer': '_move_new_state_to_right_device',
    },
)


@PATCH.acts(events.LOAD.during)
def refresh_copies_after_loading(call: events.TrainerCall) -> Iterator[None]:
    # The saved parameter groups refer to these classes. torch reads them with `weights_only`, which refuses any class
    # that was not declared safe.
    torch.serialization.add_safe_globals([torch.optim.AdamW, mcore.optimizer.Adam])
    yield
    for optimizer in offload_optimizer.find_all(call.trainer.optimizer):
        offload_optimizer.refresh_copies(optimizer)


@PATCH.wraps(f'{_DISTRIBUTED}._copy_model_params_to_main_params')
def refresh_master_weights(original: Original[None], self: Optimizer, state_dict: object = None) -> None:
    """Copy the model's weights to the master weights, also with an offloading optimizer."""
    original(self, state_dict)
    if offload_optimizer.is_offloading(self.optimizer):
        # Upstream has returned early, as if there were no separate master weights. With the optimizer hidden, a second
        # call takes the usual path.
        with swapped(self, optimizer=None):
            original(self, state_dict)


@PATCH.wraps(f'{_HYBRID}._update_fp32_params_by_new_state')
def skip_fp32_weights(original: Original[None], self: Optimizer) -> None:
    """Hide the fp32 weights from upstream, which looks up an fp32 copy of every weight. They have no such copy."""
    with_fp32_copy = {weight: values for weight, values in self.state.items() if weight in self.param_to_fp32_param}
    with swapped(self, state=with_fp32_copy):
        original(self)


@PATCH.wraps(f'{_DISTRIBUTED}._set_main_param_and_optimizer_states')
def supply_master_param(original: Original[None], self: Optimizer, model_param: Tensor, tensors: Tensors) -> None:
    """Supply the master weight as `param` and as `master_param`. The fully reshardable format saves only `param`."""
    if offload_optimizer.is_offloading(self.optimizer):
        tensors = {'master_param': tensors['param'], **tensors}
    original(self, model_param, tensors)


@PATCH.detects(
    WrongResult(
        topic=Topic.OFFLOADING,
        when='`--optimizer_cpu_offload`, and trained weights that are loaded from `--mcore_model` or `--mcore_adapter` '
        'without optimizer state. A 16-bit job with the precision-aware optimizer is not affected',
        consequence='The first step replaces the loaded weights with stale weights from before the load.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the weights after this job's first step",
    )
)
def loaded_weights_overwritten(job: JobFacts) -> str | None:
    if not job['optimizer_cpu_offload'] or job.is_export:
        return None
    if job.is_16_bit and job['use_precision_aware_optimizer']:  # Upstream refreshes the only copies that there are.
        return None
    if not job.is_16_bit and job['optimizer_offload_fraction'] == 0:  # fp32 weights on the device have no copy.
        return None
    flag = _flag_that_loads_trained_weights(job)
    if flag is None or resume_with_optimizer(job):  # Such a resume crashes, and so has no wrong result.
        return None

    evidence = f'The job offloads its optimizer, and trains weights that it loads from --{flag}.'
    losses = [line.number('loss') for line in training_steps(job.outputs.first_steps)[:2]]
    if len(losses) == 2 and None not in losses and not job.had_on(PATCH.name):
        evidence += f' The first two logged losses are {losses[0]:.3g} and {losses[1]:.3g}.'
    return evidence


def _flag_that_loads_trained_weights(job: JobFacts) -> str | None:
    """Return the flag whose weights are loaded after the optimizer has copied them. It does not copy frozen weights."""
    if job['mcore_adapter']:
        return 'mcore_adapter'
    # With LoRA, these flags also train a part of the base model.
    trains_base_modules = job['modules_to_save'] or job['task_type'] == 'seq_cls' or job['lora_bias'] == 'all'
    if job['mcore_model'] and (job['tuner_type'] != 'lora' or trains_base_modules):
        return 'mcore_model'
    return None
