"""Make torch answer requests for CUDA with the CPU. `torch.cuda.is_available()` stays false.

Functions are replaced outright. A TorchFunctionMode would tax every operator, and it reaches neither other threads
nor the recomputation inside `backward`.
"""

import functools
import resource
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, cast

import torch
import torch.utils._device

from swift_guard.patching import Versions, swapped
from swift_guard.placement.redirect import FACTORIES, names_default_accelerator, on_own_device
from swift_guard.upstream import Original

CPU = torch.device('cpu')


class Event:
    """Work on a CPU is done when its call returns, so there is never anything to wait for."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def query(self) -> bool:
        return True

    record = wait = synchronize = __init__


class Stream(Event):
    wait_stream = wait_event = Event.wait

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


class _TypeName(str):
    """`torch.FloatTensor` that also equals `torch.cuda.FloatTensor`, the only name Megatron accepts."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(self) == other.replace('torch.cuda.', 'torch.')

    def __ne__(self, other: object) -> bool:
        return not self == other


def _on_cpu(device: object) -> object:
    numbered = isinstance(device, (str, torch.device)) and str(device).startswith('cuda:')
    return CPU if numbered or names_default_accelerator(device) else device


def _factory_on_cpu(factory: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(factory)
    def on_cpu(*args: object, **kwargs: object) -> object:
        if 'device' in kwargs:
            kwargs['device'] = _on_cpu(kwargs['device'])
        kwargs.pop('pin_memory', None)
        return factory(*args, **kwargs)

    return _scriptable_as(factory, on_cpu)


def _scriptable_as(original: Original[object], replacement: Callable[..., object]) -> Callable[..., object]:
    """TorchScript knows operators by identity."""
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, operator)
    return replacement


def _in_fp32(product: Callable[..., torch.Tensor]) -> Callable[..., object]:
    """Sums in fp32 and rounds once, as an accelerator does."""

    @functools.wraps(product)
    def widened(*operands: torch.Tensor, **options: object) -> object:
        if options or len(operands) < 2 or not operands[0].dtype == operands[1].dtype == torch.bfloat16:
            return product(*operands, **options)
        return product(*(None if each is None else each.float() for each in operands)).bfloat16()

    return _scriptable_as(product, widened)


def _move_to_cpu(move: Callable[..., object]) -> Callable[..., object]:
    return functools.wraps(move)(on_own_device(move, position=1, own=_on_cpu))


def _type(self: torch.Tensor, *args: Any, **kwargs: Any) -> object:
    result = torch._C.TensorBase.type(self, *args, **kwargs)
    return _TypeName(result.replace('torch.meta.', 'torch.')) if isinstance(result, str) else result


def _allowing_uneven_parts(all_gather: Callable[..., object]) -> Callable[..., object]:
    """NCCL does, and gloo does not."""

    @functools.wraps(all_gather)
    def gather(tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
        if async_op or all(part.shape == tensor.shape for part in tensor_list):
            return all_gather(tensor_list, tensor, group, async_op)
        group = group or torch.distributed.group.WORLD
        tensor_list[group.rank()].data.copy_(tensor.detach())
        for source, part in zip(torch.distributed.get_process_group_ranks(group), tensor_list, strict=True):
            torch.distributed.broadcast(part.data, source, group)

    return gather


def _outside_autograd(all_reduce: Callable[..., object]) -> Callable[..., object]:
    """gloo averages in a thread of its own, which edits the tensor's graph while torch reads it: a rare segfault."""

    @functools.wraps(all_reduce)
    def reduce(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        return all_reduce(tensor.detach() if tensor.requires_grad else tensor, *args, **kwargs)

    return reduce


def _averaging_by_sum(all_reduce: Callable[..., object]) -> Callable[..., object]:
    """Before torch 2.8, gloo has no ReduceOp.AVG. Each rank divides first, so that the call may be asynchronous."""
    operations = torch.distributed.ReduceOp

    @functools.wraps(all_reduce)
    def reduce(tensor: torch.Tensor, op: Any = operations.SUM, group: Any = None, async_op: bool = False) -> object:
        if op == operations.AVG:
            tensor.detach().div_(torch.distributed.get_world_size(group))
            op = operations.SUM
        return all_reduce(tensor, op, group, async_op)

    return reduce


def _peak_memory(device: object = None) -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == 'darwin' else 1024)


def _returning(make: Callable[[], object]) -> Callable[..., object]:
    # A new function for each name: Dynamo rejects one object under two.
    return lambda *args, **kwargs: make()


@functools.cache
def install() -> None:
    # `with torch.device('meta')` recognises factories by identity, from a set that it builds on first use.
    torch.utils._device._device_constructors()
    for name in FACTORIES:
        setattr(torch, name, _factory_on_cpu(getattr(torch, name)))

    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        # Without bf16 instructions, torch multiplies in a plain loop that is many times slower.
        for holder, name in ((torch, 'matmul'), (torch.Tensor, 'matmul'), (torch.nn.functional, 'linear')):
            setattr(holder, name, _in_fp32(getattr(holder, name)))

    tensor, module, dist = cast(Any, (torch.Tensor, torch.nn.Module, torch.distributed))
    tensor.to, module.to, tensor.type = _move_to_cpu(tensor.to), _move_to_cpu(module.to), _type
    tensor.cuda = lambda self, *args, **kwargs: self.cpu()
    tensor.pin_memory = lambda self, *args, **kwargs: self
    tensor.record_stream = lambda self, stream: None
    dist.all_gather, dist.all_reduce = _allowing_uneven_parts(dist.all_gather), _outside_autograd(dist.all_reduce)
    if Versions('torch', below='2.8').match():
        dist.all_reduce = _averaging_by_sum(dist.all_reduce)

    stream = Stream()
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        current_device=_returning(lambda: CPU),
        current_stream=_returning(lambda: stream),
        default_stream=_returning(lambda: stream),
        stream=_returning(nullcontext),
        is_current_stream_capturing=_returning(lambda: False),
        max_memory_reserved=_peak_memory,
        manual_seed=lambda seed: torch.default_generator.manual_seed(seed),
    )
    for name in ('set_device', 'set_stream', 'synchronize'):
        setattr(torch.cuda, name, _returning(lambda: None))
    for name in ('range_push', 'range_pop'):
        setattr(torch.cuda.nvtx, name, _returning(lambda: None))
    for module in cast(Any, (torch.cuda, torch.cuda.random)):
        module.get_rng_state = _returning(torch.get_rng_state)
        module.set_rng_state = lambda new_state, device=None: torch.set_rng_state(new_state)


def on_meta() -> AbstractContextManager[object]:
    """Within the block, what is meant for the accelerator gets no memory at all."""
    move = torch.Tensor.to

    def stay_on_meta(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if (self.is_meta or isinstance(self, torch.nn.Parameter)) and args and isinstance(args[0], (str, torch.device)):
            args = ('meta', *args[1:])
        return move(self, *args, **kwargs)

    stack = ExitStack()
    stack.enter_context(swapped(sys.modules[__name__], CPU=torch.device('meta')))
    stack.enter_context(swapped(torch.Tensor, to=stay_on_meta, cuda=lambda self, *args, **kwargs: self.to('meta')))
    return stack
