"""Find the stage and the micro-batch in which a NaN began. Nothing is read from the device until there is one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from swift_guard.errors import SwiftGuardError
from swift_guard.supervise import samples
from swift_guard.upstream import Model, Tensor, mcore, mpu, torch


class _Pass(NamedTuple):
    """A forward pass, with the sums of what it received and what it gave."""

    batch: str
    rows: list[int]
    received: Tensor | None
    gave: Tensor | None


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

    def around(self, forward_step: Callable[..., Any]) -> Callable[..., object]:
        def forward(data_iterator: object, model: Model, *others: object, **options: object) -> object:
            received = _total(_stage_input(model))
            output, loss_func = forward_step(data_iterator, model, *others, **options)
            batch, chunk = (
                (samples.newest(), samples.newest_rows),
                mcore.utils.get_attr_wrapped_model(model, 'vp_stage'),
            )
            if not mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk):
                self._passes.append(_Pass(*batch, received, _total(output)))
                return output, loss_func

            def loss(*args: object, **kwargs: object) -> object:  # not the output, which may be every logit
                result = loss_func(*args, **kwargs)
                self._passes.append(_Pass(*batch, received, _total(result[0] if isinstance(result, tuple) else None)))
                return result

            return output, loss

        return forward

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
