from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Optimizer, Original, Tensor, Tensors

PATCH = Patch(
    group='crashes',
    fault='A resume with `--use_precision_aware_optimizer` crashes, as a padding flag is taken for optimizer state.',
    retire_when='megatron-core 0.17 is the oldest supported.',
    versions=Versions('megatron-core', '0.15', '0.17'),
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._set_main_param_and_optimizer_states')
def drop_the_padding_flag(original: Original[None], self: Optimizer, model_param: Tensor, tensors: Tensors) -> None:
    original(self, model_param, {name: value for name, value in tensors.items() if name != 'padding'})
