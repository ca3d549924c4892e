from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch
from swift_guard.patching.versions import MCORE_BRIDGE

PATCH = Patch(
    'lora-replicas',
    fault='On an NPU whose MindSpeed is older than 0.15, or is a clone that pip does not know, a LoRA job with tensor '
    'parallelism crashes in its first save: "Invalid access pattern". Every rank claims the replicated matrices.',
    retire_when='mcore-bridge names the tensor-parallel group when it saves a plain layer.',
    versions=MCORE_BRIDGE,
)


@PATCH.wraps('mcore_bridge.tuners.utils:sharded_state_dict_default')
def name_the_group(original: Callable[..., Any], module: Any, *args: Any, **options: Any) -> Any:
    """Megatron uses it only for a layer that cannot describe its own shards."""
    from megatron.core import parallel_state

    return original(module, *args, **{'tp_group': parallel_state.get_tensor_model_parallel_group(), **options})
