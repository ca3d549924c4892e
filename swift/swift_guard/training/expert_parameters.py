"""Find the parameters of a MoE model's routed experts, and their gradients.

An expert is "replicated" if every tensor-parallel rank holds a full copy of it and trains that copy on its own tokens.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from swift_guard.common import run_state
from swift_guard.upstream import Model, Parameter, Tensor


class _Span(NamedTuple):
    """The place of one parameter's gradient in a flat gradient buffer."""

    start: int
    end: int
    is_replicated_expert: bool


def of_routed_experts(models: list[Model]) -> list[Parameter]:
    """Return the parameters of the routed experts. The shared expert is an ordinary dense layer, and is left out."""
    parameters = []
    for model in models:
        for name, parameter in model.named_parameters():
            if '.experts.' in name:
                parameters.append(parameter)
    return parameters


def is_reduced_as_dense(parameter: Parameter) -> bool:
    """Return whether Megatron sums this gradient over the dense layers' data-parallel group, and not the experts'."""
    return getattr(parameter, 'allreduce', True)


def mark_replicated(parameter: Parameter) -> None:
    """Note that this parameter's gradient must be summed over the tensor-parallel ranks."""
    run_state.note_on(parameter).is_replicated_expert = True
    # Without tensor_model_parallel, the gradient norm counts only one of the copies. Without sequence_parallel,
    # Megatron does not sum the gradient a second time.
    vars(parameter).update(tensor_model_parallel=False, sequence_parallel=False)


def replicated_gradients(chunk: Model) -> Iterator[Tensor]:
    """Yield the gradients of a model chunk's replicated experts, as views of Megatron's gradient buffers.

    Gradients that lie next to each other share one view, so the caller needs few collectives and no copy.
    """
    # Only Megatron's DDP wrapper has `buffers` as an attribute. On any other module that name is torch's method.
    for buffer in vars(chunk).get('buffers', ()):
        spans = []
        for parameter, location in buffer.param_index_map.items():
            start, end = location[:2]
            spans.append(_Span(start, end, run_state.notes_of(parameter).is_replicated_expert))

        for is_replicated, group in groupby(sorted(spans), key=lambda span: span.is_replicated_expert):
            if is_replicated:
                neighbours = list(group)
                yield buffer.grad_data[neighbours[0].start : neighbours[-1].end]
