from collections.abc import Callable
from typing import Any

from swift_guard.checkpoint import offload
from swift_guard.patching import Patch
from swift_guard.patching.versions import MEGATRON_CORE

PATCH = Patch(
    'resume-adam-step',
    fault="After a resume with `--optimizer_cpu_offload`, Adam's step count restarts on the host and stands still on "
    'the device, so the updates have the wrong size.',
    report='https://github.com/NovaSky-AI/SkyRL/pull/1403',
    retire_when='megatron-core restores the count on both.',
    versions=MEGATRON_CORE,
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._set_main_param_and_optimizer_states')
def keep_the_restored_step(original: Callable[..., None], self: Any, model_param: Any, tensors: Any) -> None:
    """The step among `tensors` is not from the checkpoint: it is left over from setting up the state."""
    if offload.is_offloading(self.optimizer):
        group, index = self.model_param_group_index_map[model_param]
        state = self.optimizer.state[self.optimizer.param_groups[group]['params'][index]]
        if 'step' in state:
            tensors = {**tensors, 'step': state['step']}
    original(self, model_param, tensors)


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer._load_checkpoint')
def let_the_device_count_on(original: Callable[..., None], self: Any) -> None:
    """The device's Adam counts in its groups, which are overwritten from these before every step."""
    original(self)
    for part in offload.offloading_parts(self.optimizer):
        for group in part.param_groups:
            group.pop('step', None)
