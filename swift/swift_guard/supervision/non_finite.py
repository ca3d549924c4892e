"""Find the pipeline stage and the micro-batch in which a NaN or an infinity began.

For each forward pass, the sum of the stage's input and the sum of its output are kept on the device. A sum is not
finite if any element is not finite. The sums are read only after a failure, so a healthy step has no device sync.
"""

from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.errors import SwiftGuardError
from swift_guard.supervision import samples
from swift_guard.upstream import Model, Tensor, mcore, mpu, torch


class MicroBatch(NamedTuple):
    """What is reported about one micro-batch of a step."""

    rows: list[int]  # indices into the prepared dataset
    description: str
    is_non_finite: bool  # the forward pass produced a NaN or an infinity


@dataclass
class _ForwardPass:
    description: str
    rows: list[int]
    input_sum: Tensor | None  # None on the first stage, whose input is the tokens
    output_sum: Tensor | None = None


def _sum_on_device(tensor: object) -> Tensor | None:
    if not isinstance(tensor, torch.Tensor):
        return None
    return tensor.detach().sum(dtype=torch.float32)


def _is_non_finite(total: Tensor | None) -> bool:
    """Return whether a sum is a NaN or an infinity. This waits for the device."""
    return total is not None and not total.isfinite().item()


def sum_stage_input(model: Model) -> Tensor | None:
    """Sum what this pipeline stage has received. Call this before the forward pass, which may replace that input."""
    unwrapped = mcore.utils.unwrap_model(model)
    language_model = getattr(unwrapped, 'language_model', unwrapped)  # a multimodal model contains its language model
    decoder = getattr(language_model, 'decoder', None)
    return _sum_on_device(getattr(decoder, 'input_tensor', None))


class Trail:
    """The record of this rank's forward passes in one step."""

    def __init__(self) -> None:
        self._passes: list[_ForwardPass] = []
        self._fetched: tuple[str, list[int]] | None = None

    def add_fetch(self, batch: object) -> None:
        """Record which micro-batch the current forward pass has taken. Later ones may have been loaded already."""
        self._fetched = samples.origin_of(batch)

    def add_forward_pass(self, model: Model, input_sum: Tensor | None, output: object) -> None:
        """Record the forward pass of the micro-batch that was fetched, or else of the one that was loaded last."""
        description, rows = self._fetched or (samples.newest_description(), samples.newest_rows)
        self._fetched = None
        forward_pass = _ForwardPass(description, rows, input_sum)
        virtual_stage = mcore.utils.get_attr_wrapped_model(model, 'vp_stage')
        # The last stage's output can be all of the logits, which is large. `add_loss` sums that stage's loss instead.
        if not mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=virtual_stage):
            forward_pass.output_sum = _sum_on_device(output)
        self._passes.append(forward_pass)

    def add_loss(self, result: object) -> None:
        """Complete the newest forward pass with the result of its loss function, whose first element is the loss."""
        if self._passes and isinstance(result, tuple):
            self._passes[-1].output_sum = _sum_on_device(result[0])

    def micro_batches(self) -> list[MicroBatch]:
        """Return the step's micro-batches. This waits for the device."""
        return [
            MicroBatch(list(forward.rows), forward.description.strip(), _is_non_finite(forward.output_sum))
            for forward in self._passes
        ]

    def make_error(self, step: int, extra_text: str = '') -> SwiftGuardError:
        """Return an error that says where the NaN began, and leave only the suspect samples in the failure report.

        This uses only what this rank knows, because the other ranks may be waiting in a collective.
        """
        non_finite_passes = [forward for forward in self._passes if _is_non_finite(forward.output_sum)]
        # A finite input with a non-finite output means that the NaN began on this stage.
        began_here = [forward for forward in non_finite_passes if not _is_non_finite(forward.input_sum)]

        if began_here:
            origin = "in this rank's forward pass"
        elif non_finite_passes:
            origin = 'on an earlier pipeline stage'
        else:
            origin = 'in the backward pass or on a later pipeline stage'

        suspects = began_here or non_finite_passes
        if suspects:
            samples.publish([forward.description for forward in suspects])

        # run/remedies.py finds the remedy by the words "gradient is not finite".
        error = SwiftGuardError(
            f'The gradient is not finite in step {step}. The NaN or infinity began {origin}.{extra_text}'
        )
        error.followed = not began_here  # so that the diagnosis prefers the rank on which the NaN began
        return error
