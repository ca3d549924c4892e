"""Make torch use the CPU wherever CUDA is requested. `torch.cuda.is_available()` stays false.

`install` replaces torch's functions directly. A `TorchFunctionMode` would be less invasive, but it slows down every
operator, and it is not active in other threads or in the recomputation inside `backward`.
"""

import functools
import resource
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import torch.utils._device

from swift_guard.patching import Versions, swapped
from swift_guard.placement.redirect import FACTORIES, names_default_accelerator, on_own_device
from swift_guard.upstream import Original

# The device that takes the GPU's place. `on_meta` changes it for a while, so read it at each call.
CPU = torch.device('cpu')


@functools.cache
def install() -> None:
    """Redirect torch to the CPU for the rest of this process. Further calls do nothing."""
    _redirect_factories()
    if not _cpu_has_bf16_instructions():
        _multiply_bf16_in_fp32()
    _redirect_tensor_methods()
    _adapt_collectives_to_gloo()
    _replace_cuda_functions()


def on_meta() -> AbstractContextManager[object]:
    """Return a context in which tensors that are meant for the accelerator go to the meta device and use no memory."""
    move = torch.Tensor.to

    def stay_on_meta(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        belongs_on_meta = self.is_meta or isinstance(self, torch.nn.Parameter)
        if belongs_on_meta and args and isinstance(args[0], (str, torch.device)):
            args = ('meta', *args[1:])
        return move(self, *args, **kwargs)

    def move_to_meta(self: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return self.to('meta')

    stack = ExitStack()
    stack.enter_context(swapped(sys.modules[__name__], CPU=torch.device('meta')))
    stack.enter_context(swapped(torch.Tensor, to=stay_on_meta, cuda=move_to_meta))
    return stack


# Creating and moving tensors


def _redirect_factories() -> None:
    """Make `torch.empty`, `torch.zeros` and the other factories create CPU tensors when they are asked for CUDA."""
    # `with torch.device('meta')` recognises the factories by identity, from a set that torch builds on first use.
    # Build that set now, so that it holds the original functions.
    torch.utils._device._device_constructors()
    for name in FACTORIES:
        setattr(torch, name, _wrap_factory(getattr(torch, name)))


def _wrap_factory(factory: Callable[..., object]) -> Callable[..., object]:
    """Return the factory, with a CUDA device replaced by the CPU, and without pinned memory, which needs a GPU."""

    @functools.wraps(factory)
    def create_on_cpu(*args: object, **kwargs: object) -> object:
        if 'device' in kwargs:
            kwargs['device'] = _cpu_instead_of_cuda(kwargs['device'])
        kwargs.pop('pin_memory', None)
        return factory(*args, **kwargs)

    return register_with_torchscript(factory, create_on_cpu)


def _cpu_instead_of_cuda(device: object) -> object:
    """Return the CPU for any way to name a GPU, such as `'cuda'`, `'cuda:3'` or `0`. Return other values unchanged."""
    is_numbered_gpu = isinstance(device, (str, torch.device)) and str(device).startswith('cuda:')
    if is_numbered_gpu or names_default_accelerator(device):
        return CPU
    return device


def register_with_torchscript(original: Original[object], replacement: Callable[..., object]) -> Callable[..., object]:
    """Make TorchScript treat `replacement` as the same operator as `original`, and return `replacement`.

    TorchScript recognises functions by identity.
    """
    operator = torch.jit._builtins._find_builtin(original)
    if operator:
        torch.jit._builtins._register_builtin(replacement, operator)
    return replacement


def _redirect_tensor_methods() -> None:
    """Make the methods that move tensors and modules keep them on the CPU."""
    # As `Any`, because mypy forbids assigning a method.
    tensor_class: Any = torch.Tensor
    module_class: Any = torch.nn.Module

    tensor_class.to = _wrap_to(tensor_class.to)
    module_class.to = _wrap_to(module_class.to)
    tensor_class.type = _tensor_type
    tensor_class.cuda = lambda self, *args, **kwargs: self.cpu()
    tensor_class.pin_memory = lambda self, *args, **kwargs: self
    tensor_class.record_stream = lambda self, stream: None


def _wrap_to(method: Callable[..., object]) -> Callable[..., object]:
    """Return a `to` method, with a CUDA device in its arguments replaced by the CPU."""
    redirected = on_own_device(method, position=1, own=_cpu_instead_of_cuda)
    return functools.wraps(method)(redirected)


class _TypeName(str):
    """A name such as `torch.FloatTensor` that also equals `torch.cuda.FloatTensor`, the only name Megatron accepts."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(self) == other.replace('torch.cuda.', 'torch.')

    def __ne__(self, other: object) -> bool:
        return not self == other


def _tensor_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> object:
    """Replace `Tensor.type`, which either returns the name of the tensor's type or converts the tensor."""
    result = torch._C.TensorBase.type(self, *args, **kwargs)
    if isinstance(result, str):
        return _TypeName(result.replace('torch.meta.', 'torch.'))
    return result


# Matrix products in bf16


def _cpu_has_bf16_instructions() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _multiply_bf16_in_fp32() -> None:
    """Multiply bf16 matrices in fp32. Without bf16 instructions, torch uses a plain loop that is many times slower."""
    products = [(torch, 'matmul'), (torch.Tensor, 'matmul'), (torch.nn.functional, 'linear')]
    for holder, name in products:
        setattr(holder, name, _wrap_product(getattr(holder, name)))


def _wrap_product(product: Callable[..., torch.Tensor]) -> Callable[..., object]:
    """Wrap a matrix product so that it computes bf16 inputs in fp32 and rounds once, as an accelerator does."""

    @functools.wraps(product)
    def multiply_in_fp32(*operands: torch.Tensor, **options: object) -> object:
        if options or len(operands) < 2:
            return product(*operands, **options)
        if operands[0].dtype != torch.bfloat16 or operands[1].dtype != torch.bfloat16:
            return product(*operands)
        return product(*map(_to_fp32, operands)).bfloat16()

    return register_with_torchscript(product, multiply_in_fp32)


def _to_fp32(operand: torch.Tensor | None) -> torch.Tensor | None:
    if operand is None:  # the bias of `linear` is optional
        return None
    return operand.float()


# Collectives


def _adapt_collectives_to_gloo() -> None:
    """Make the collectives accept with gloo what upstream relies on with NCCL."""
    distributed: Any = torch.distributed
    distributed.all_gather = _allow_uneven_parts(distributed.all_gather)
    distributed.all_reduce = _reduce_outside_autograd(distributed.all_reduce)
    if Versions('torch', below='2.8').match():
        distributed.all_reduce = _average_by_sum(distributed.all_reduce)


def _allow_uneven_parts(all_gather: Callable[..., object]) -> Callable[..., object]:
    """Return an `all_gather` that accepts parts of different shapes. NCCL accepts them, but gloo does not."""

    @functools.wraps(all_gather)
    def gather(tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
        """Gather equal parts as usual, and uneven parts with one broadcast per rank."""
        if async_op or all(part.shape == tensor.shape for part in tensor_list):
            return all_gather(tensor_list, tensor, group, async_op)

        group = group or torch.distributed.group.WORLD
        tensor_list[group.rank()].data.copy_(tensor.detach())
        source_ranks = torch.distributed.get_process_group_ranks(group)
        for source_rank, part in zip(source_ranks, tensor_list, strict=True):
            torch.distributed.broadcast(part.data, source_rank, group)
        return None

    return gather


def _reduce_outside_autograd(all_reduce: Callable[..., object]) -> Callable[..., object]:
    """Return an `all_reduce` that detaches its tensor, which avoids a rare segfault.

    gloo averages in a thread of its own. That thread would change the tensor's autograd graph while torch reads it.
    """

    @functools.wraps(all_reduce)
    def reduce(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        if tensor.requires_grad:
            tensor = tensor.detach()
        return all_reduce(tensor, *args, **kwargs)

    return reduce


def _average_by_sum(all_reduce: Callable[..., object]) -> Callable[..., object]:
    """Return an `all_reduce` that supports `ReduceOp.AVG`, which gloo lacks before torch 2.8."""
    reduce_ops = torch.distributed.ReduceOp

    @functools.wraps(all_reduce)
    def reduce(tensor: torch.Tensor, op: Any = reduce_ops.SUM, group: Any = None, async_op: bool = False) -> object:
        if op == reduce_ops.AVG:
            # Each rank divides before the sum and not after it, so that the call can still be asynchronous.
            tensor.detach().div_(torch.distributed.get_world_size(group))
            op = reduce_ops.SUM
        return all_reduce(tensor, op, group, async_op)

    return reduce


# The `torch.cuda` module


class Event:
    """A replacement for `torch.cuda.Event`. Work on a CPU is done when its call returns, so nothing has to wait."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def query(self) -> bool:
        return True

    def record(self, *args: object, **kwargs: object) -> None:
        pass

    def wait(self, *args: object, **kwargs: object) -> None:
        pass

    def synchronize(self, *args: object, **kwargs: object) -> None:
        pass


class Stream(Event):
    """A replacement for `torch.cuda.Stream`. A stream shares `query` and `synchronize` with an event."""

    def wait_stream(self, *args: object, **kwargs: object) -> None:
        pass

    def wait_event(self, *args: object, **kwargs: object) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def _replace_cuda_functions() -> None:
    """Replace the device, stream, memory, profiling and random-number functions of `torch.cuda`."""
    only_stream = Stream()
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        current_device=_ignore_arguments(lambda: CPU),
        current_stream=_ignore_arguments(lambda: only_stream),
        default_stream=_ignore_arguments(lambda: only_stream),
        stream=_ignore_arguments(nullcontext),
        is_current_stream_capturing=_ignore_arguments(lambda: False),
        max_memory_reserved=_peak_resident_bytes,
        manual_seed=lambda seed: torch.default_generator.manual_seed(seed),
    )
    for name in ('set_device', 'set_stream', 'synchronize'):
        setattr(torch.cuda, name, _ignore_arguments(lambda: None))
    for name in ('range_push', 'range_pop'):
        setattr(torch.cuda.nvtx, name, _ignore_arguments(lambda: None))
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update(
            get_rng_state=_ignore_arguments(torch.get_rng_state),
            set_rng_state=lambda new_state, device=None: torch.set_rng_state(new_state),
        )


def _ignore_arguments(function: Callable[[], object]) -> Callable[..., object]:
    """Return a new function that accepts any arguments and returns `function()`.

    Each name in torch needs a function of its own, because Dynamo rejects one function object under two names.
    """
    return lambda *args, **kwargs: function()


def _peak_resident_bytes(device: object = None) -> int:
    """Return the peak resident memory of this process, which ms-swift then logs as `memory(GiB)`."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == 'darwin':
        return peak
    return peak * 1024  # Linux counts in KiB, and macOS in bytes
