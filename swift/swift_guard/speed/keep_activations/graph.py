"""Find the memory that autograd holds for the backward pass, by walking the graph.

`saved_tensors_hooks` would be simpler. But under such hooks, the backward pass gets plain tensors in place of the saved
parameters, and Megatron and Transformer Engine read attributes of those parameters.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from swift_guard.upstream import Model, Tensor, torch

Storages = dict[int, int]  # the bytes of each storage, by its identity. Several views of one storage count once
_RAW_PREFIX = '_raw_saved_'


def nodes_of(values: Iterable[object]) -> tuple[Any, ...]:
    """Return the graph's nodes that have computed the tensors among these values."""
    return tuple(value.grad_fn for value in values if isinstance(value, torch.Tensor))


def saved_between(inputs: Iterable[Any], outputs: Iterable[Any]) -> Storages:
    """Return the storages that the nodes have saved, from after the nodes `inputs` up to the nodes `outputs`."""
    visited = set(inputs)
    pending = list(outputs)
    saved: list[object] = []
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        saved.extend(_saved_by(node))
        pending.extend(earlier for earlier, _ in node.next_functions)
    return _storages_of(saved)


def weights_of(layers: Iterable[Model]) -> Storages:
    """Return the storages of the layers' parameters and buffers, which exist whether or not a layer is recomputed."""
    tensors: list[object] = []
    for layer in layers:
        tensors.extend(layer.buffers())
        for parameter in layer.parameters():
            # A quantized parameter holds its data in attributes.
            tensors += [parameter, *vars(parameter).values()]
    return _storages_of(tensors)


@functools.cache
def _saving_attributes(node_class: type) -> list[str]:
    """Return the attributes in which torch shows what a kind of node has saved."""
    return [name for name in dir(node_class) if name.startswith(_RAW_PREFIX)]


def _saved_by(node: Any) -> Iterator[object]:
    """Yield what a node has saved. If possible, do so without unpacking, which can run hooks or release the tensor."""
    node_class: type = type(node)
    for name in _saving_attributes(node_class):
        packed = [each for each in _as_tuple(getattr(node, name)) if each is not None]
        if all(_shows_its_data(each) for each in packed):
            yield from (each.data for each in packed)
        elif name == f'{_RAW_PREFIX}tensors' and hasattr(node, 'saved_tensors'):  # a function written in Python
            yield from node.saved_tensors
        else:
            yield from _as_tuple(getattr(node, name.removeprefix('_raw')))


def _shows_its_data(packed: object) -> bool:
    """Return False on older releases of torch, in which a saved tensor can only be unpacked."""
    return hasattr(type(packed), 'data')


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, (tuple, list)):
        return tuple(value)
    return (value,)


def _storages_of(values: Iterable[object]) -> Storages:
    tensors: list[Tensor] = [value for value in values if isinstance(value, torch.Tensor)]
    storages = {}
    for tensor in tensors:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            storages[storage._cdata] = storage.nbytes()
    return storages
