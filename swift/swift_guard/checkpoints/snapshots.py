"""Turn exported weights into host tensors that later training steps cannot change.

A weight that comes from an accelerator is a copy already. A weight that lives on the host, as on a CPU rank or in an
offloaded module, can be exported as a view of itself, and only such a view is copied.
"""

from collections.abc import Iterator

from swift_guard.upstream import Model, Tensor, torch


class Snapshots:
    """Takes snapshots of tensors that are exported from these models. Create it after LoRA has been merged."""

    def __init__(self, models: list[Model]) -> None:
        self._live_storages: set[int] = set()  # The addresses of the host memory that the models use.
        self._copies_everything = False
        for tensor in _tensors_of(models):
            if tensor.device.type != 'cpu':
                continue
            if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                self._live_storages.add(tensor.untyped_storage().data_ptr())
            else:  # A special type, such as FSDP's shards, does not show where its values are.
                self._copies_everything = True

    def take(self, tensor: Tensor) -> Tensor:
        """Return the tensor's values on the host, in memory that the models do not use."""
        on_host = tensor.detach().cpu()
        if self._copies_everything or on_host.untyped_storage().data_ptr() in self._live_storages:
            return on_host.clone(memory_format=torch.contiguous_format)
        return on_host


def _tensors_of(models: list[Model]) -> Iterator[Tensor]:
    """Yield the parameters and buffers, and the tensors that a module holds in plain attributes."""
    for model in models:
        yield from model.parameters()
        yield from model.buffers()
        for module in model.modules():
            for value in vars(module).values():
                if isinstance(value, torch.Tensor):
                    yield value
