"""Check where a model's tensors are, and make a reference model like its policy."""

from collections.abc import Iterator

from swift_guard.device import get_device
from swift_guard.upstream import Model, Parameter, Tensor, as_built


def _tensors(model: Model) -> Iterator[tuple[str, Parameter]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _may_stay_on_host(model: Model, name: str, tensor: Tensor) -> bool:
    """Scalars mix with any device, and mcore-bridge keeps some large tables on the host on purpose."""
    owner = model.get_submodule(name.rpartition('.')[0])
    return tensor.ndim == 0 or tensor.numel() == 0 or bool(getattr(owner, 'cpu_offload', False)) or tensor.is_pinned()


def stray_tensors(model: Model, offloaded: bool = False) -> list[str]:
    """`name is on device`, for each parameter and buffer that is not on this rank's device."""
    device = get_device()
    return [
        f'{name} is on {tensor.device}'
        for name, tensor in _tensors(model)
        if str(tensor.device) != device
        and not (tensor.device.type == 'cpu' and (offloaded or _may_stay_on_host(model, name, tensor)))
    ]


def match_policy(reference: Model, policy: Model) -> None:
    """Only the policy is moved by upstream in every case, and only it is cast by Megatron's Float16Module."""
    reference.to(get_device())
    dtypes = {name: as_built(tensor).dtype for name, tensor in _tensors(policy)}
    for name, tensor in _tensors(reference):
        if tensor.dtype != dtypes.get(name, tensor.dtype):
            tensor.data = tensor.data.to(dtypes[name])
