"""Setups that watch which layers keep their activations and how much those take, and a simulated allocator."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from tests.harness.probes import count_as_upstream


@dataclass
class Watched:
    """What one rank has seen. Each list has one entry per step."""

    kept: list = field(default_factory=list)  # layers that ran with gradients in the forward pass
    recomputed: list = field(default_factory=list)  # layers that ran again in the backward pass
    most_saved_bytes: int = 0  # by the kept layers of all micro-batches in flight
    peak_bytes: int = 0  # of the simulated allocator


class _SavedTensors:
    """Counts the distinct storages that autograd holds, from the moment of saving until they are released."""

    def __init__(self, watched):
        self._watched = watched
        self._references = Counter()
        self._bytes = 0

    def pack(self, weights, tensor):
        packed = tensor.detach()
        storage = tensor.untyped_storage()
        if storage.data_ptr() in weights:
            return packed
        key = (storage.data_ptr(), storage.nbytes())
        if not self._references[key]:
            self._bytes += storage.nbytes()
        self._references[key] += 1
        self._watched.most_saved_bytes = max(self._watched.most_saved_bytes, self._bytes)
        weakref.finalize(packed, self._release, key)
        return packed

    def _release(self, key):
        self._references[key] -= 1
        if not self._references[key]:
            self._bytes -= key[1]


def watch_layers(count_bytes=False):
    """The rank's result is a `Watched`. The bytes come from autograd's hooks, which the patch does not use."""
    import torch
    from mcore_bridge.model.modules import TransformerBlock
    from swift.megatron.trainers.base import BaseMegatronTrainer

    watched = Watched()
    saved = _SavedTensors(watched)
    layer_forward = TransformerBlock._layer_forward
    run_train_step = BaseMegatronTrainer.run_train_step

    def counted_step(*args):
        watched.kept.append(0)
        watched.recomputed.append(0)
        return run_train_step(*args)

    def counted_layer(block, layer, *args, **kwargs):
        if not torch.is_grad_enabled() or not watched.kept:  # a patch may test the layers before the first step
            return layer_forward(block, layer, *args, **kwargs)
        if torch._C._current_graph_task_id() >= 0:
            watched.recomputed[-1] += 1
            return layer_forward(block, layer, *args, **kwargs)
        watched.kept[-1] += 1
        if not count_bytes:
            return layer_forward(block, layer, *args, **kwargs)
        weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
        with torch.autograd.graph.saved_tensors_hooks(partial(saved.pack, weights), lambda packed: packed):
            return layer_forward(block, layer, *args, **kwargs)

    count_as_upstream(__file__)
    TransformerBlock._layer_forward = counted_layer
    BaseMegatronTrainer.run_train_step = counted_step
    return lambda: watched


watch_bytes = partial(watch_layers, count_bytes=True)


def recompute_with_transformer_engine():
    """Make the blocks call Transformer Engine's `checkpoint`, as they do with FP8, whose kernels need a GPU."""
    import torch
    from mcore_bridge.model.modules import TransformerBlock
    from transformer_engine.pytorch import distributed

    from swift_guard.patching import Overlay, swapped

    checkpointed_forward = TransformerBlock._checkpointed_forward

    def as_with_fp8(block, **kwargs):
        with swapped(block, config=Overlay(block.config, fp8='hybrid')):
            return checkpointed_forward(block, **kwargs)

    count_as_upstream(__file__)
    TransformerBlock._checkpointed_forward = as_with_fp8
    distributed._get_cuda_rng_state = lambda **options: torch.get_rng_state()
    distributed._set_cuda_rng_state = lambda state, **options: torch.set_rng_state(state)


def route_everything_to_the_first_experts(from_step):
    """Make every token choose the first experts from this step on, so that one rank receives all tokens."""
    import torch
    from megatron.core.transformer.moe.router import TopKRouter
    from swift.megatron.trainers.base import BaseMegatronTrainer

    gating = TopKRouter.gating
    run_train_step = BaseMegatronTrainer.run_train_step
    steps = []

    def noted_step(*args):
        steps.append(None)
        return run_train_step(*args)

    def skewed(router, hidden_states):
        logits = gating(router, hidden_states)
        if len(steps) < from_step:
            return logits
        return logits + 30 * (torch.arange(logits.shape[-1]) < router.topk)

    TopKRouter.gating = skewed
    BaseMegatronTrainer.run_train_step = noted_step


class SimulatedDevice:
    """The memory functions of `torch.cuda`, for a device that holds every tensor that a training step creates."""

    OUTSIDE_BYTES = 1 << 18  # taken by the context and the collectives

    def __init__(self, total_bytes):
        self.overall_peak = 0
        self._total = total_bytes
        self._storages = set()
        self._allocated = 0
        self._peak = 0

    def note(self, storage):
        import torch

        if storage._cdata in self._storages:
            return
        self._storages.add(storage._cdata)
        self._allocated += storage.nbytes()
        weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        self._peak = max(self._peak, self._allocated)
        self.overall_peak = max(self.overall_peak, self._allocated + self.OUTSIDE_BYTES)
        if self.overall_peak > self._total:
            raise torch.OutOfMemoryError('CUDA out of memory.')

    def _free(self, key, size):
        self._storages.discard(key)
        self._allocated -= size

    def memory_allocated(self, device):
        return self._allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device):
        return self._peak

    def reset_peak_memory_stats(self, device):
        self._peak = self._allocated

    def mem_get_info(self, device):
        return self._total - self.OUTSIDE_BYTES - self._allocated, self._total

    def empty_cache(self):
        pass


def on_a_simulated_device(total_bytes):
    """Give the patch a device of this size, which raises when it is full. The rank's result is a `Watched`."""
    import torch
    from swift.megatron.trainers.base import BaseMegatronTrainer
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from swift_guard.speed.keep_activations import allocator

    device = SimulatedDevice(total_bytes)
    report = watch_layers()
    run_train_step = BaseMegatronTrainer.run_train_step

    def storages_of(values):
        return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]

    class Allocating(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            existing = {storage._cdata for storage in storages_of((args, kwargs))}
            for storage in storages_of(result):
                if storage._cdata not in existing:
                    device.note(storage)
            return result

    def step_on_the_device(*args):
        with Allocating():
            result = run_train_step(*args)
        report().peak_bytes = device.overall_peak
        return result

    allocator.get_device = lambda: 'cuda:0'
    allocator.device_module = lambda: device
    BaseMegatronTrainer.run_train_step = step_on_the_device
    return report
