"""nan-origin: say on which pipeline stage, and with which samples, a NaN began.

Upstream: ms-swift's `wrap_model` turns on `check_for_nan_in_grad`. Megatron's `check_grads` then raises an error when
the norm of a rank's gradients is a NaN or an infinity.

Problem: every stage that the NaN reaches raises the same "found NaN in local grad norm", and no stage names a sample.

Fix: keep the sum of each forward pass's input and output on the device. Read those sums only after that error, and
raise an error that says where the NaN began.
"""

import re
from collections.abc import Iterator

from swift_guard.common import run_state
from swift_guard.patching import Patch, events
from swift_guard.supervision import samples
from swift_guard.supervision.non_finite import Trail, sum_stage_input
from swift_guard.upstream import TRAINER, Dataset, Original, T, Trainer

PATCH = Patch(
    group='supervision',
    fault='Every pipeline stage that a NaN reaches reports the same error, and no stage names the samples that caused '
    'the NaN.',
    retire_when='megatron-core says where a NaN began.',
    contract={'forward_step': "Within `train_step`, the trainer's attribute is a function that calls the real method."},
    needs={'megatron.core.utils': 'get_attr_wrapped_model unwrap_model'},
)

_MEGATRON_NAN_ERROR = re.compile('found (NaN|Inf) in local grad norm')
# If a watchdog runs, the `watchdog` patch records the samples, and this patch only reads them.
_RECORDER = samples.Recorder(active_with_watchdog=False)


@PATCH.acts(events.STEP.during)
def explain_nan_error(step: events.Step) -> Iterator[None]:
    """Replace Megatron's NaN error, which ends the job anyway, with an error that says where the NaN began."""
    trail = Trail()
    run_state.of(step.trainer).trail = trail
    try:
        yield
    except RuntimeError as error:
        # If this patch's observers have stopped, the trail is incomplete and would mislead.
        if PATCH.can_observe() and _MEGATRON_NAN_ERROR.search(str(error)):
            raise trail.make_error(step.number) from error
        raise


@PATCH.observes(events.FORWARD.during)
def record_forward_pass(forward: events.Forward) -> Iterator[None]:
    input_sum = sum_stage_input(forward.model)
    yield
    trail = run_state.of(forward.trainer).trail
    if trail:
        trail.add_forward_pass(forward.model, input_sum, output=forward.result[0])


@PATCH.observes(events.FETCH.after)
def record_fetch(fetch: events.Fetch) -> None:
    trail = run_state.of(fetch.trainer).trail
    if trail:
        trail.add_fetch(fetch.result)


@PATCH.observes(events.LOSS.after)
def record_loss(loss: events.TrainerCall) -> None:
    trail = run_state.of(loss.trainer).trail
    if trail:
        trail.add_loss(loss.result)


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def track_drawn_rows(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: object) -> T:
    return original(self, dataset, _RECORDER.wrap_sampler(batch_sampler))


@PATCH.observes(events.DRAW.during)
def record_each_batch(draw: events.Draw) -> Iterator[None]:
    yield from _RECORDER.record_draw(draw)
