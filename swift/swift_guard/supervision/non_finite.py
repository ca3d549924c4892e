"""Find the stage and the micro-batch in which a NaN began. Nothing is read from the device until there is one."""

from dataclasses import dataclass

from swift_guard.errors import SwiftGuardError
from swift_guard.supervision import samples
from swift_guard.upstream import Model, Tensor, mcore, mpu, torch


@dataclass
class _Pass:
    """A forward pass, with the sums of what it received and what it gave."""

    batch: str
    rows: list[int]
    received: Tensor | None
    gave: Tensor | None = None


def _total(tensor: object) -> Tensor | None:
    return tensor.detach().sum(dtype=torch.float32) if isinstance(tensor, torch.Tensor) else None


def _is_bad(total: Tensor | None) -> bool:
    return total is not None and not total.isfinite().item()


def _stage_input(model: Model) -> Tensor | None:
    network = mcore.utils.unwrap_model(model)
    decoder = getattr(getattr(network, 'language_model', network), 'decoder', None)
    return getattr(decoder, 'input_tensor', None)


class Trail:
    def __init__(self) -> None:
        self._passes: list[_Pass] = []

    @staticmethod
    def input_of(model: Model) -> Tensor | None:
        """Sum what this pipeline stage has received. Call it before the forward pass, which may replace that."""
        return _total(_stage_input(model))

    def add_forward_pass(self, model: Model, received: Tensor | None, output: object) -> None:
        new = _Pass(samples.newest(), samples.newest_rows, received)
        chunk = mcore.utils.get_attr_wrapped_model(model, 'vp_stage')
        # The last stage's output may be every logit, so its loss is summed instead.
        if not mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk):
            new.gave = _total(output)
        self._passes.append(new)

    def add_loss(self, result: object) -> None:
        """Complete the newest forward pass with the result of its loss function."""
        if self._passes and isinstance(result, tuple):
            self._passes[-1].gave = _total(result[0])

    def micro_batches(self) -> list[tuple[list[int], str, bool]]:
        """The rows and the description of each, and whether its forward pass gave a NaN or an infinity."""
        return [(list(each.rows), each.batch.strip(), _is_bad(each.gave)) for each in self._passes]

    def explanation(self, step: int, addition: str = '') -> SwiftGuardError:
        """From this rank alone: the others may be waiting in a collective."""
        bad = [each for each in self._passes if _is_bad(each.gave)]
        begun_here = [each for each in bad if not _is_bad(each.received)]
        if bad:
            samples.show(*(each.batch for each in begun_here or bad))
            origin = "in this rank's forward pass" if begun_here else 'on an earlier pipeline stage'
        else:
            origin = 'in the backward pass or on a later pipeline stage'
        error = SwiftGuardError(
            f'The gradient is not finite in step {step}. The NaN or infinity began {origin}.{addition}'
        )
        error.followed = not begun_here
        return error
