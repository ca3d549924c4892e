"""lora-replicas: save a LoRA checkpoint under tensor parallelism with an old or unrecognised MindSpeed.

Upstream: with such a MindSpeed, mcore-bridge builds LoRA's replicated matrices as plain torch layers. To save them, it
calls Megatron's `sharded_state_dict_default` without a tensor-parallel group.

Problem: without the group, every tensor-parallel rank declares itself the main replica of those matrices. The first
save crashes with "Invalid access pattern for ShardedTensor".

Fix: pass the group. Megatron uses it only for a layer that cannot describe its own shards, so other layers are saved
as before.
"""

from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.upstream import Model, Original, T, mpu

PATCH = Patch(
    group='crashes',
    fault='On an NPU whose MindSpeed is older than 0.15, or is a clone that pip does not know, a LoRA job with tensor '
    'parallelism crashes in its first save with "Invalid access pattern". Every rank tries to save the replicated '
    'matrices.',
    retire_when='mcore-bridge passes the tensor-parallel group when it saves a plain layer.',
    versions=MCORE_BRIDGE,
)


@PATCH.wraps('mcore_bridge.tuners.utils:sharded_state_dict_default')
def pass_tensor_parallel_group(original: Original[T], module: Model, *args: object, **options: object) -> T:
    options.setdefault('tp_group', mpu.get_tensor_model_parallel_group())
    return original(module, *args, **options)
