"""What MindSpeed and transfer_to_npu do for megatron-core and mcore-bridge. ms-swift's own code gets none of it."""

import functools
import sys

import torch
import torch.distributed as dist
import torch.utils._device
from torch.utils._pytree import tree_map

from swift_guard.placement.redirect import FACTORIES
from swift_guard.portable import cpu_megatron, stand_ins
from tests.harness.fake_npu.runtime import host_view

HOOKS = stand_ins.HOOKS


def _refuse_ms_swift():
    """Raise if the CUDA call came from ms-swift's Megatron code, which must not rely on being redirected."""
    frame = sys._getframe(2)
    while frame.f_globals['__name__'].startswith(('swift_guard.', 'tests.harness.')) and frame.f_back:
        frame = frame.f_back
    if frame.f_globals['__name__'].startswith('swift.megatron'):
        raise AssertionError(f'CUDA was called from {frame.f_globals["__name__"]}')


def _for_megatron_only(function):
    def call(*args, **kwargs):
        _refuse_ms_swift()
        return function(*args, **kwargs)

    return call


def _rewriting_cuda(function):
    """Return the function, changed to take a CUDA device as the NPU."""

    def to_npu(value):
        if isinstance(value, (str, torch.device)) and str(value).startswith('cuda'):
            _refuse_ms_swift()
            return f'npu:{torch.device(value).index or torch.npu.current_device()}'
        return value

    @functools.wraps(function)
    def call(*args, **kwargs):
        if type(kwargs.get('device')) is int:
            kwargs['device'] = f'npu:{kwargs["device"]}'
        for needs_pinned_memory in ('pin_memory', 'non_blocking'):
            kwargs.pop(needs_pinned_memory, None)
        return function(*map(to_npu, args), **{name: to_npu(value) for name, value in kwargs.items()})

    if operator := torch.jit._builtins._find_builtin(function):
        torch.jit._builtins._register_builtin(call, operator)
    return call


def _through_gloo(collective):
    return lambda *args, **kwargs: collective(*tree_map(host_view, args), **tree_map(host_view, kwargs))


def install():
    """Redirect torch's CUDA functions to the simulated NPU, and its collectives to gloo."""
    torch.utils._device._device_constructors()
    for name in FACTORIES:
        setattr(torch, name, _rewriting_cuda(getattr(torch, name)))
    for movable in (torch.Tensor, torch.nn.Module):
        movable.to = _rewriting_cuda(movable.to)
        movable.cuda = _for_megatron_only(lambda self, *args, **kwargs: self.to(f'npu:{torch.npu.current_device()}'))
    forwarded = ('current_device', 'current_stream', 'stream', 'synchronize', 'empty_cache', 'max_memory_reserved')
    for name in (*forwarded, 'manual_seed'):
        setattr(torch.cuda, name, _for_megatron_only(getattr(torch.npu, name)))
    for module in (torch.cuda, torch.cuda.random):
        for name in ('get_rng_state', 'set_rng_state'):
            setattr(module, name, _for_megatron_only(getattr(torch.npu, name)))
    torch.cuda.Stream = type('Stream', (torch.npu.Stream,), {'__init__': _for_megatron_only(lambda self: None)})
    torch.cuda.Event = torch.npu.Event
    torch.cuda.is_current_stream_capturing = _for_megatron_only(lambda: False)  # megatron-core 0.21 asks
    torch.Tensor.pin_memory = lambda self, device=None: self
    torch.Tensor.is_pinned = lambda self: False
    real_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: real_type(self, *args) if args else real_type(self).replace('npu', 'cuda')
    for name in ('all_reduce', 'all_gather', 'broadcast', 'all_gather_into_tensor', 'reduce_scatter_tensor'):
        setattr(dist, name, _through_gloo(getattr(dist, name)))


@HOOKS.after_import('swift.utils.torch_utils', 'mcore_bridge.utils.torch_utils')
def see_the_npu(module):
    """Make only upstream's device helpers see an NPU. The rest of upstream's NPU code needs the real torch_npu."""
    module.is_torch_npu_available = lambda: True


HOOKS.after_import('megatron.core.jit')(cpu_megatron.run_fusions_eagerly)
HOOKS.wraps('swift.utils.torch_utils:init_process_group')(cpu_megatron.use_gloo)
HOOKS.wraps('mcore_bridge.utils.megatron_utils:set_random_seed')(cpu_megatron.seed_rng_tracker)
HOOKS.wraps('megatron.core.tensor_parallel.random:_set_cuda_rng_state')(cpu_megatron.set_cpu_rng_state)
