from swift_guard.checkpoints import offload
from swift_guard.patching import Patch, Versions, events
from swift_guard.upstream import Optimizer, Original, Tensor, Tensors

PATCH = Patch(
    group='results',
    fault="After a resume with `--optimizer_cpu_offload`, Adam's step count restarts on the host and stands still on "
    'the device, so the updates have the wrong size.',
    report='https://github.com/NovaSky-AI/SkyRL/pull/1403',
    retire_when='megatron-core restores the count on both.',
    changes_numbers='With offload, the size of the updates after a resume.',
    versions=Versions('megatron-core', '0.15', '0.21'),
    fault_in={'megatron.core.optimizer.distrib_optimizer:DistributedOptimizer': '_set_main_param_and_optimizer_states'},
    needs={'megatron.core.optimizer.distrib_optimizer:DistributedOptimizer': 'model_param_group_index_map'},
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._set_main_param_and_optimizer_states')
def keep_the_restored_step(original: Original[None], self: Optimizer, model_param: Tensor, tensors: Tensors) -> None:
    """The step among `tensors` is not from the checkpoint: it is left over from setting up the state."""
    if offload.is_offloading(self.optimizer):
        group, index = self.model_param_group_index_map[model_param]
        state = self.optimizer.state[self.optimizer.param_groups[group]['params'][index]]
        if 'step' in state:
            tensors = {**tensors, 'step': state['step']}
    original(self, model_param, tensors)


@PATCH.acts(events.LOAD.after)
def let_the_device_count_on(call: events.TrainerCall) -> None:
    """The device's Adam counts in its groups, which are overwritten from these before every step."""
    trainer = call.trainer
    for part in offload.offloading_parts(trainer.optimizer):
        for group in part.param_groups:
            group.pop('step', None)
