from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.upstream import Model, Original, T, mpu

PATCH = Patch(
    group='crashes',
    fault='On an NPU whose MindSpeed is older than 0.15, or is a clone that pip does not know, a LoRA job with tensor '
    'parallelism crashes in its first save: "Invalid access pattern". Every rank claims the replicated matrices.',
    retire_when='mcore-bridge names the tensor-parallel group when it saves a plain layer.',
    versions=MCORE_BRIDGE,
)


@PATCH.wraps('mcore_bridge.tuners.utils:sharded_state_dict_default')
def name_the_group(original: Original[T], module: Model, *args: object, **options: object) -> T:
    """Megatron uses it only for a layer that cannot describe its own shards."""
    return original(module, *args, **{'tp_group': mpu.get_tensor_model_parallel_group(), **options})
