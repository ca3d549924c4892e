from collections.abc import Iterator

from swift_guard.checkpoints import offload
from swift_guard.patching import Patch, Versions, events, swapped
from swift_guard.upstream import Optimizer, Original, Tensor, Tensors, mcore, torch

_DISTRIBUTED = 'megatron.core.optimizer.distrib_optimizer:DistributedOptimizer'
_HYBRID = 'megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer'
PATCH = Patch(
    group='results',
    fault='With `--optimizer_cpu_offload`, the first step overwrites weights loaded from `--mcore_model` or '
    '`--mcore_adapter` with older copies, and a resume crashes, unless the optimizer is precision-aware.',
    report='https://github.com/NVIDIA/Megatron-LM/pull/5071',
    retire_when="megatron-core refreshes the offloading optimizer's copies whenever weights are loaded.",
    changes_numbers='With offload, loaded weights survive the first step.',
    versions=Versions('megatron-core', '0.15', '0.21'),
    fault_in={_DISTRIBUTED: '_copy_model_params_to_main_params', _HYBRID: '_update_fp32_params_by_new_state'},
    swaps={_DISTRIBUTED: 'optimizer', 'megatron.core.optimizer.cpu_offloading:HybridDeviceOptimizer': 'state?'},
    needs={
        'megatron.core.optimizer': 'Adam',
        'megatron.core.optimizer.cpu_offloading:HybridDeviceOptimizer': '_move_new_state_to_right_device',
    },
)


@PATCH.acts(events.LOAD.during)
def refresh_after_loading(call: events.TrainerCall) -> Iterator[None]:
    # Saved parameter groups name these classes, and are read back with weights_only.
    torch.serialization.add_safe_globals([torch.optim.AdamW, mcore.optimizer.Adam])
    yield
    for part in offload.offloading_parts(call.trainer.optimizer):
        offload.refresh_copies(part)


@PATCH.wraps(f'{_DISTRIBUTED}._copy_model_params_to_main_params')
def refresh_master_weights(original: Original[None], self: Optimizer, state_dict: object = None) -> None:
    """Upstream stops early for an offloading optimizer, as if it never had separate master weights."""
    original(self, state_dict)
    if offload.is_offloading(self.optimizer):
        with swapped(self, optimizer=None):
            original(self, state_dict)


@PATCH.wraps(f'{_HYBRID}._update_fp32_params_by_new_state')
def skip_fp32_weights(original: Original[None], self: Optimizer) -> None:
    """Upstream looks up a wider copy of every weight, and fp32 ones have none."""
    with_a_copy = {weight: state for weight, state in self.state.items() if weight in self.param_to_fp32_param}
    with swapped(self, state=with_a_copy):
        original(self)


@PATCH.wraps(f'{_DISTRIBUTED}._set_main_param_and_optimizer_states')
def supply_the_master(original: Original[None], self: Optimizer, model_param: Tensor, tensors: Tensors) -> None:
    """The fully reshardable format stores it once, and upstream asks for it under two names."""
    if offload.is_offloading(self.optimizer):
        tensors = {'master_param': tensors['param'], **tensors}
    original(self, model_param, tensors)
