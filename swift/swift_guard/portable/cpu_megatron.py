"""The places where Megatron needs more than a redirected `torch.cuda` to run on a CPU."""

import functools
import logging
import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from swift_guard.patching import LenientHooks, Overlay
from swift_guard.upstream import Arguments, Config, Optimizer, Original, T, Tensor, Trainer, torch

HOOKS = LenientHooks('cpu-adaptor', before_ms_swift=True)


def hide_accelerators() -> None:
    for variable in ('CUDA_VISIBLE_DEVICES', 'ASCEND_RT_VISIBLE_DEVICES'):
        os.environ[variable] = ''


@HOOKS.before_import('swift')
def hide_what_no_variable_hides() -> None:
    torch.backends.mps.is_available = functools.cache(lambda: False)  # Dynamo expects a cached function
    if find_spec('torch_npu'):  # or upstream would adapt Megatron to it
        import_module('torch_npu').npu.is_available = lambda: False


@HOOKS.before_import('megatron.core')
def redirect_cuda() -> None:
    from swift_guard.portable import cpu_torch

    cpu_torch.install()


@HOOKS.after_import('megatron.core.jit')
def run_fusions_eagerly(module: ModuleType) -> None:
    # Compiling them needs a C++ compiler, and more time than a short run has.
    vars(module)['jit_fuser'] = lambda function: function


@HOOKS.after_import('megatron.core.models.common.embeddings.rotary_pos_embedding')
def keep_the_rotary_table_on_the_cpu(module: ModuleType) -> None:
    """megatron-core 0.21 calls `torch.device('cuda', current_device())`, and our current device is no index."""

    def device(kind: str, index: Any = None) -> object:
        return index if isinstance(index, torch.device) else torch.device(kind, index)

    vars(module)['torch'] = Overlay(module.torch, device=device)


@HOOKS.wraps('swift.utils.torch_utils:init_process_group')
def use_gloo(original: Original[None], backend: str | None = None, *args: object, **kwargs: object) -> None:
    original('gloo', *args, **kwargs)


@HOOKS.wraps('swift.megatron.utils.megatron_lm_utils:warmup_jit_function')
def skip_warmup(original: Original[None], config: Config, args: Arguments) -> None:
    """Nothing is compiled, and the warm-up would run at the full --max_length."""


@HOOKS.first_of().wraps(
    'mcore_bridge.utils.safetensors:StreamingSafetensorSaver.add_tensor',
    'swift.utils.safetensors:StreamingSafetensorSaver.add_tensor',
)
def save_a_copy(original: Original[None], self: object, name: str, tensor: Tensor | None) -> None:
    """The move from an accelerator makes one. Without it, safetensors refuses a weight that has two names."""
    original(self, name, None if tensor is None else tensor.clone())


@HOOKS.first_of().wraps(
    'mcore_bridge.utils.megatron_utils:set_random_seed', 'swift.megatron.utils.megatron_lm_utils:set_random_seed'
)
def seed_the_tracker(
    original: Original[None], seed_: int, data_parallel_random_init: bool = False, *args: object, **kwargs: object
) -> None:
    """Upstream skips Megatron's RNG tracker when it counts no GPU."""
    from megatron.core import tensor_parallel

    original(seed_, data_parallel_random_init, *args, **kwargs)
    tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed(), *args, **kwargs)


@HOOKS.wraps('megatron.core.tensor_parallel.random:_set_cuda_rng_state')
def set_cpu_rng_state(original: Original[None], new_state: Tensor, *args: object, **kwargs: object) -> None:
    torch.set_rng_state(new_state)


@HOOKS.after_import('megatron.core.tensor_parallel.random')
def accept_one_generator(module: ModuleType) -> None:
    logging.getLogger(module.__name__).addFilter(lambda record: 'CPU RNG state changed' not in record.getMessage())


@HOOKS.wraps('megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu')
def sizes_as_numpy(original: Original[T], tensor: Tensor, as_numpy: bool = False, *args: object, **kwargs: object) -> T:
    """Upstream converts only CUDA tensors, and all_to_all_single rejects split sizes that are tensors."""
    result = original(tensor, as_numpy, *args, **kwargs)
    return result.numpy() if as_numpy and hasattr(result, 'numpy') else result


@HOOKS.wraps(
    'megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer._get_sub_optimizer_param_groups'
)
def split_for_offload(original: Original[T], self: Optimizer, offload_fraction: float) -> T:
    from swift_guard.portable.cpu_offload import posing_as_cuda

    with posing_as_cuda(param for group in self.param_groups for param in group['params']):
        return original(self, offload_fraction)


@HOOKS.wraps('megatron.core.dist_checkpointing.exchange_utils:_get_empty_tensor_for_exchange')
def receive_in_place(
    original: Original[Any], shard_id: object, needed_shards: Any, unneeded_shards: object, loaded_tensors: Any
) -> Any:
    """Upstream receives only CUDA shards in place, and ms-swift loads a LoRA run's base weights in no other way."""
    tensor, device = original(shard_id, needed_shards, unneeded_shards, loaded_tensors)
    if shard_id in needed_shards:
        tensor = loaded_tensors[shard_id] = needed_shards[shard_id].data
    return tensor, device


@HOOKS.wraps('swift.megatron.trainers.kto_trainer:DummyKTOTrainer.gather_for_metrics')
def gather_a_scalar(original: Original[T], self: object, input_data: Tensor, *args: object, **kwargs: object) -> T:
    """gloo, unlike NCCL, minds the shape."""
    return original(self, input_data.flatten(), *args, **kwargs)


@HOOKS.wraps('megatron.core.dist_checkpointing.strategies.async_utils:PersistentAsyncCaller.async_loop')
def start_save_worker(original: Original[None], *args: object, **kwargs: object) -> None:
    """The worker, a process of its own, takes its rank modulo the GPU count."""
    torch.cuda.device_count = lambda: 1
    original(*args, **kwargs)


@HOOKS.wraps('swift.megatron.trainers.base:BaseMegatronTrainer._create_dataloader')
def give_the_loader_its_own_generator(original: Original[Any], self: Trainer, *args: object, **kwargs: object) -> Any:
    """It seeds its workers from the host's generator, which here is the one that dropout draws from."""
    loader = original(self, *args, **kwargs)
    loader.generator = torch.Generator().manual_seed(self.args.seed)
    return loader
