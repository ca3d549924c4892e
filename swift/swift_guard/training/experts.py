"""Experts that every tensor-parallel rank holds whole, and trains on its own tokens."""

from collections.abc import Iterator
from itertools import groupby

from swift_guard.common import run_state
from swift_guard.upstream import Model, Parameter, Tensor


def routed(model: Model) -> list[Parameter]:
    """The parameters of the routed experts, and not of the shared one."""
    return [parameter for name, parameter in model.named_parameters() if '.experts.' in name]


def is_reduced_as_dense(parameter: Parameter) -> bool:
    """Over the dense layers' data-parallel group."""
    return getattr(parameter, 'allreduce', True)


def treated_as_dense(model: Model) -> list[Parameter]:
    return [parameter for parameter in routed(model) if is_reduced_as_dense(parameter)]


def mark_replicated(parameter: Parameter) -> None:
    run_state.note_on(parameter).is_replicated_expert = True
    vars(parameter).update(tensor_model_parallel=False, sequence_parallel=False)


def replicated_gradients(chunk: Model) -> Iterator[Tensor]:
    """Views of the gradient buffer, one for each run of neighbours: few collectives, and no copy."""
    for buffer in vars(chunk).get('buffers', ()):  # only DDP's: elsewhere the name is torch's method
        places = buffer.param_index_map.items()
        spans = sorted((span[:2], run_state.notes_of(weight).is_replicated_expert) for weight, span in places)
        for replicated, run in groupby(spans, key=lambda entry: entry[1]):
            if replicated:
                bounds = [bound for span, _ in run for bound in span]
                yield buffer.grad_data[bounds[0] : bounds[-1]]
