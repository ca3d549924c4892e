"""Find a model's misplaced tensors, and place a reference model as its policy is placed."""

from collections.abc import Iterator

from swift_guard.device import get_device
from swift_guard.upstream import Model, Parameter, Tensor, as_built


def _named_tensors(model: Model) -> Iterator[tuple[str, Parameter]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _may_stay_on_cpu(model: Model, name: str, tensor: Tensor) -> bool:
    """Return whether a CPU tensor of this model does no harm there."""
    # torch lets a scalar mix with tensors on any device, and an empty tensor has no data to move.
    if tensor.ndim == 0 or tensor.numel() == 0:
        return True
    # mcore-bridge keeps some large tables on the CPU on purpose, and sets `cpu_offload` on their module.
    module_name = name.rpartition('.')[0]
    if getattr(model.get_submodule(module_name), 'cpu_offload', False):
        return True
    # Memory is pinned only by code that means to keep it on the CPU.
    return tensor.is_pinned()


def misplaced_tensors(model: Model, offloaded: bool = False) -> list[str]:
    """Return "NAME is on DEVICE" for each parameter and buffer that is not on this rank's device.

    `offloaded` says that the job has moved the entire model to the CPU on purpose.
    """
    own_device = get_device()
    misplaced = []
    for name, tensor in _named_tensors(model):
        if str(tensor.device) == own_device:
            continue
        if tensor.device.type == 'cpu' and (offloaded or _may_stay_on_cpu(model, name, tensor)):
            continue
        misplaced.append(f'{name} is on {tensor.device}')
    return misplaced


def match_policy(reference: Model, policy: Model) -> None:
    """Move the reference to this rank's device, and give each of its tensors the dtype that it has in the policy."""
    reference.to(get_device())
    policy_dtypes = {name: as_built(tensor).dtype for name, tensor in _named_tensors(policy)}
    for name, tensor in _named_tensors(reference):
        if name in policy_dtypes and tensor.dtype != policy_dtypes[name]:
            tensor.data = tensor.data.to(policy_dtypes[name])
