"""Adapt the places where upstream needs more than the redirected `torch.cuda` of `cpu_torch.py` to run on a CPU."""

import functools
import inspect
import logging
import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from swift_guard.patching import LenientHooks, Overlay
from swift_guard.speed import host_buffers
from swift_guard.upstream import Arguments, Config, Optimizer, Original, T, Tensor, Trainer, torch

HOOKS = LenientHooks('cpu-adaptor', before_ms_swift=True)


def hide_accelerators() -> None:
    """Hide every GPU and NPU from this process and its children."""
    for variable in ('CUDA_VISIBLE_DEVICES', 'ASCEND_RT_VISIBLE_DEVICES'):
        os.environ[variable] = ''


@HOOKS.before_import('swift')
def hide_mps_and_npu() -> None:
    """Make Apple's MPS and torch_npu report that they are unavailable, which no environment variable does."""
    torch.backends.mps.is_available = functools.cache(lambda: False)  # Dynamo expects a cached function here
    if find_spec('torch_npu'):
        # Otherwise ms-swift would adapt Megatron to the NPU.
        import_module('torch_npu').npu.is_available = lambda: False


@HOOKS.before_import('megatron.core')
def redirect_cuda() -> None:
    """Redirect torch's CUDA functions to the CPU before Megatron imports any of them."""
    from swift_guard.portable import cpu_torch

    cpu_torch.install()


@HOOKS.after_import('megatron.core.jit')
def run_fusions_eagerly(module: ModuleType) -> None:
    """Leave Megatron's fused functions uncompiled. Compiling them is slow, and needs a C++ compiler."""
    vars(module)['jit_fuser'] = lambda function: function


@HOOKS.after_import('mcore_bridge.model.modules.hyper_connection_gated')
def run_hyper_connections_eagerly(module: ModuleType) -> None:
    """Undo `torch.compile` for Qwen3.8-Flash-Next's functions. On a CPU, compiling them takes minutes."""
    for name, value in list(vars(module).items()):
        if hasattr(value, '_torchdynamo_orig_callable'):
            vars(module)[name] = inspect.unwrap(value)


@HOOKS.after_import('megatron.core.models.common.embeddings.rotary_pos_embedding')
def keep_rotary_table_on_cpu(module: ModuleType) -> None:
    """Let `torch.device('cuda', current_device())` give the CPU in this module.

    megatron-core 0.21 makes that call, and our `current_device` returns a device and not an index.
    """

    def device(kind: str, index: Any = None) -> object:
        if isinstance(index, torch.device):
            return index
        return torch.device(kind, index)

    vars(module)['torch'] = Overlay(module.torch, device=device)


@HOOKS.wraps('swift.utils.torch_utils:init_process_group')
def use_gloo(original: Original[None], backend: str | None = None, *args: object, **kwargs: object) -> None:
    """Create the process group with gloo, whichever backend is requested."""
    original('gloo', *args, **kwargs)


@HOOKS.wraps('swift.megatron.utils.megatron_lm_utils:warmup_jit_function')
def skip_warmup(original: Original[None], config: Config, args: Arguments) -> None:
    """Skip the compiler's warm-up. Nothing is compiled here, and the warm-up would run at the full --max_length."""


@HOOKS.first_of().wraps(
    'mcore_bridge.utils.safetensors:StreamingSafetensorSaver.add_tensor',
    'swift.utils.safetensors:StreamingSafetensorSaver.add_tensor',
)
def save_a_copy(original: Original[None], self: object, name: str, tensor: Tensor | None) -> None:
    """Copy each tensor before it is saved, as the move from an accelerator to the host would.

    Without the copy, a weight that has two names would share its memory between them, and safetensors refuses that.
    A tensor in a host buffer has been through that move already.
    """
    if tensor is not None and not host_buffers.is_in_a_buffer(tensor):
        tensor = tensor.clone()
    original(self, name, tensor)


@HOOKS.first_of().wraps(
    'mcore_bridge.utils.megatron_utils:set_random_seed', 'swift.megatron.utils.megatron_lm_utils:set_random_seed'
)
def seed_rng_tracker(
    original: Original[None], seed_: int, data_parallel_random_init: bool = False, *args: object, **kwargs: object
) -> None:
    """Seed Megatron's RNG tracker too. Upstream skips the tracker when it finds no GPU."""
    from megatron.core import tensor_parallel

    original(seed_, data_parallel_random_init, *args, **kwargs)
    tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed(), *args, **kwargs)


@HOOKS.wraps('megatron.core.tensor_parallel.random:_set_cuda_rng_state')
def set_cpu_rng_state(original: Original[None], new_state: Tensor, *args: object, **kwargs: object) -> None:
    """Set the state of the CPU's generator, which takes the place of CUDA's."""
    torch.set_rng_state(new_state)


@HOOKS.after_import('megatron.core.tensor_parallel.random')
def silence_cpu_rng_warning(module: ModuleType) -> None:
    """Drop Megatron's warning that GPU code has used the CPU's generator. Here that is the only generator."""
    logging.getLogger(module.__name__).addFilter(lambda record: 'CPU RNG state changed' not in record.getMessage())


@HOOKS.wraps('megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu')
def convert_sizes_to_numpy(
    original: Original[Any], tensor: Tensor, as_numpy: bool = False, *args: object, **kwargs: object
) -> Any:
    """Honour `as_numpy` for CPU tensors too.

    Upstream converts only CUDA tensors, and `all_to_all_single` rejects split sizes that are still tensors.
    """
    result = original(tensor, as_numpy, *args, **kwargs)
    if as_numpy and hasattr(result, 'numpy'):
        return result.numpy()
    return result


@HOOKS.wraps(
    'megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer._get_sub_optimizer_param_groups'
)
def split_for_offload(original: Original[T], self: Optimizer, offload_fraction: float) -> T:
    """Let the offloading optimizer divide the parameters between device and host, as if they were on a GPU."""
    from swift_guard.portable.cpu_offload import pretend_on_cuda

    parameters = []
    for group in self.param_groups:
        parameters += group['params']
    with pretend_on_cuda(parameters):
        return original(self, offload_fraction)


@HOOKS.wraps('megatron.core.dist_checkpointing.exchange_utils:_get_empty_tensor_for_exchange')
def receive_in_place(
    original: Original[Any], shard_id: object, needed_shards: Any, unneeded_shards: object, loaded_tensors: Any
) -> Any:
    """Receive a checkpoint shard from another rank directly into the tensor that needs it.

    Upstream does so only for CUDA tensors. ms-swift relies on it to load the base weights of a LoRA run.
    """
    tensor, device = original(shard_id, needed_shards, unneeded_shards, loaded_tensors)
    if shard_id in needed_shards:
        tensor = needed_shards[shard_id].data
        loaded_tensors[shard_id] = tensor
    return tensor, device


@HOOKS.wraps('swift.megatron.trainers.kto_trainer:DummyKTOTrainer.gather_for_metrics')
def flatten_before_gather(
    original: Original[T], self: object, input_data: Tensor, *args: object, **kwargs: object
) -> T:
    """Give a scalar metric one dimension before it is gathered. NCCL ignores the shape, but gloo checks it."""
    return original(self, input_data.flatten(), *args, **kwargs)


@HOOKS.wraps('megatron.core.dist_checkpointing.strategies.async_utils:PersistentAsyncCaller.async_loop')
def start_save_worker(original: Original[None], *args: object, **kwargs: object) -> None:
    """Report one GPU to the process that saves in the background, because it takes its rank modulo the GPU count."""
    torch.cuda.device_count = lambda: 1
    original(*args, **kwargs)


@HOOKS.wraps('swift.megatron.trainers.base:BaseMegatronTrainer._create_dataloader')
def give_loader_a_generator(original: Original[Any], self: Trainer, *args: object, **kwargs: object) -> Any:
    """Give the data loader a random generator of its own.

    By default, a loader draws its workers' seeds from the CPU's generator. Here dropout draws from that generator too,
    so starting a loader would change the dropout masks.
    """
    loader = original(self, *args, **kwargs)
    loader.generator = torch.Generator().manual_seed(self.args.seed)
    return loader
