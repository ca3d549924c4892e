"""Read the counters of the device's caching allocator. They live on the host, so reading them waits for nothing."""

from swift_guard import get_device
from swift_guard.device import device_module


class Allocator:
    """The allocator of this rank's device. Each call names the device, because autograd has threads of its own."""

    def __init__(self) -> None:
        self._module = device_module()
        self._device = get_device()

    def allocated(self) -> int:
        """Return the bytes in all live tensors."""
        return self._module.memory_allocated(self._device)

    def peak(self) -> int:
        """Return the most bytes that were allocated at one time since `reset_peak`."""
        return self._module.max_memory_allocated(self._device)

    def reset_peak(self) -> None:
        self._module.reset_peak_memory_stats(self._device)

    def release_cache(self) -> None:
        """Give unused memory back to the device. This waits for the device, so it must not be called in a step."""
        self._module.empty_cache()

    def capacity(self, margin: float) -> float:
        """Return the bytes that the allocator can hold, while the fraction `margin` of the device stays free."""
        free, total = self._module.mem_get_info(self._device)
        # What is neither free nor reserved belongs to the context, to the collectives or to other processes.
        capacity = free + self._module.memory_reserved(self._device)
        if hasattr(self._module, 'get_per_process_memory_fraction'):
            capacity = min(capacity, total * self._module.get_per_process_memory_fraction(self._device))
        return capacity - margin * total


def find() -> Allocator | None:
    """Return this rank's allocator, or None on a CPU and on a device that does not report its memory."""
    if get_device() == 'cpu':
        return None
    allocator = Allocator()
    try:
        allocator.allocated()
        allocator.peak()
        allocator.capacity(0)
    except (AttributeError, RuntimeError, TypeError):
        return None
    return allocator
