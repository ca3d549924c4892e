"""A `torch.npu` whose tensors are really on device `npu:N`, and whose memory and arithmetic are the CPU's.

Like the hardware, it refuses operands on two devices, and work from a thread that has not bound a device.
"""

import ctypes
import sys
import threading
import time
from contextlib import nullcontext
from types import ModuleType

import torch

from swift_guard.portable.cpu_torch import Event, Stream

DEVICES = 8
_DLPACK_EXTENSION_DEVICE = 12
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# A number arrives unwrapped, and these take only tensors.
_WITHOUT_NUMBERS = (torch.ops.aten.remainder.Tensor_out, torch.ops.aten.fmod.Tensor_out)
_thread = threading.local()
_libraries = []
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ('PyCapsule_GetPointer', ctypes.pythonapi)
)


def bound_device():
    """Return the index of the device that this thread has bound, or None."""
    return getattr(_thread, 'device', None)


def _is_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == 'npu'


def host_view(tensor):
    """Return a CPU tensor that shares the memory of an NPU tensor. Any other value is returned as it is."""
    if not _is_npu(tensor):
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device('cpu'), storage.nbytes())
    alias.owner = storage
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _relabel(tensor, index):
    """Return an NPU tensor on the same memory, by overwriting the device field that follows DLPack's data pointer."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    address = _capsule_pointer(capsule, b'dltensor')
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = _DLPACK_EXTENSION_DEVICE, index
    return torch.utils.dlpack.from_dlpack(capsule)


def _require_bound():
    if bound_device() is None:
        raise RuntimeError('Could not compute stream ID on device -1')


def _mapped(function, value):
    """Apply a function to each leaf of nested lists and tuples. torch's tree_map is slower than most operators."""
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)([_mapped(function, each) for each in value])
    return function(value)


def _device_of(operator, args, kwargs):
    """Return the index of the operator's device. Raise if its operands are on two devices."""
    values = []
    _mapped(values.append, (*args, *kwargs.values()))
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    devices = list(dict.fromkeys(str(tensor.device) for tensor in tensors if _is_npu(tensor) or tensor.ndim))
    if len(devices) > 1 and not operator.__name__.startswith(('_copy_from', 'index.', '_index_put')):
        raise RuntimeError(
            f'Expected all tensors to be on the same device, but found at least two devices, {" and ".join(devices)}'
        )
    device = kwargs.get('device') or next(tensor.device for tensor in tensors if _is_npu(tensor))
    return bound_device() if device.index is None else device.index


def _run_on_cpu(operator, *args, **kwargs):
    """Run an operator on CPU views of its NPU operands, and return its results as NPU tensors."""
    _require_bound()
    index = _device_of(operator, args, kwargs)
    if operator is torch.ops.aten._copy_from.default:
        host_view(args[1]).copy_(host_view(args[0]))
        return args[1]
    if operator in _WITHOUT_NUMBERS:
        args = (args[0], args[1] if isinstance(args[1], torch.Tensor) else torch.tensor(args[1], device='cpu'))
    originals = {}

    def to_host(value):
        if not _is_npu(value):
            return torch.device('cpu') if isinstance(value, torch.device) else value
        view = host_view(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        originals[id(view)] = view, value
        return view

    def to_npu(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return _relabel(value, index)
        original = originals[id(value)][1]
        if original.shape != value.shape:  # an output that the operator has resized
            resized = _relabel(value, index)
            torch.ops.aten.set_.source_Tensor(original, resized)
        return original

    options = {name: _mapped(to_host, value) for name, value in kwargs.items()}
    return _mapped(to_npu, operator(*_mapped(to_host, args), **options))


def _metadata_only(operator):
    return lambda *args, **kwargs: operator.redispatch(_CPU_KERNEL, *args, **kwargs)


def _set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index >= DEVICES:
        raise RuntimeError('Invalid device ID')
    _thread.device = index


class TimedEvent(Event):
    def record(self, stream=None):
        self._time = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later._time - self._time)


def _module():
    """Return the module `torch.npu`."""
    stream = Stream()
    module = ModuleType('torch.npu')
    vars(module).update(
        Event=TimedEvent,
        Stream=Stream,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: DEVICES,
        set_device=_set_device,
        current_device=lambda: bound_device() or 0,
        current_stream=lambda device=None: stream,
        stream=lambda stream: nullcontext(),
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        max_memory_reserved=lambda: 0,
        manual_seed=lambda seed: torch.default_generator.manual_seed(seed),
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16],
    )
    return module


def install():
    """Register the device `npu` with torch."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend('npu', _module())
    fallback, aten = torch.library.Library('_', 'IMPL'), torch.library.Library('aten', 'IMPL')
    _libraries.extend([fallback, aten])
    fallback.fallback(_run_on_cpu, 'PrivateUse1')
    views = (
        'as_strided',
        'view',
        '_reshape_alias',
        'unfold',
        'set_.source_Tensor',
        'set_.source_Storage_storage_offset',
    )
    for name in views:
        packet, _, overload = name.partition('.')
        aten.impl(name, _metadata_only(getattr(getattr(torch.ops.aten, packet), overload or 'default')), 'PrivateUse1')
    for key in ('PrivateUse1', 'AutogradPrivateUse1'):  # as torch_npu does, so that Module.to keeps its parameters
        aten.impl('_has_compatible_shallow_copy_type', lambda self, other: True, key)
    # A device that Python defines is always 0 to torch's C++ side, which new_tensor asks.
    new_tensor = torch.Tensor.new_tensor
    torch.Tensor.new_tensor = lambda self, data, **options: new_tensor(self, data, **{'device': self.device, **options})
    # The engine has no thread for a device that Python defines.
    torch.autograd.set_multithreading_enabled(False)
    sys.modules['torch.npu'] = torch.npu
