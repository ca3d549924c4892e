"""Say on which pipeline stage, and with which samples, a NaN began.

Megatron checks only the gradient norm. Every stage that the NaN reaches raises the same error, and none names a sample.

We keep a sum of each forward pass's input and output on the device, and read those sums only after such an error.
"""

import re
from collections.abc import Iterator

from swift_guard.common import run_state
from swift_guard.patching import Patch, events
from swift_guard.supervision import samples
from swift_guard.supervision.non_finite import Trail
from swift_guard.upstream import TRAINER, Dataset, Original, T, Trainer

PATCH = Patch(
    group='supervision',
    fault='A NaN is reported alike by every pipeline stage that it reaches, and without the samples that caused it.',
    retire_when='megatron-core says where a NaN began.',
    contract={'forward_step': "Within `train_step`, the trainer's attribute is a function that calls the real method."},
    needs={'megatron.core.utils': 'get_attr_wrapped_model unwrap_model'},
)

_RECORDER = samples.Recorder(active_with_watchdog=False)


@PATCH.acts(events.STEP.during)
def explain_a_nan(step: events.Step) -> Iterator[None]:
    """Replace Megatron's error, which ends the job anyway."""
    trail = Trail()
    run_state.of(step.trainer).trail = trail
    try:
        yield
    except RuntimeError as error:
        if PATCH.can_observe() and re.search('found (NaN|Inf) in local grad norm', str(error)):
            raise trail.explanation(step.number) from error
        raise


@PATCH.observes(events.FORWARD.during)
def keep_the_sums(forward: events.Forward) -> Iterator[None]:
    received = Trail.input_of(forward.model)
    yield
    if trail := run_state.of(forward.trainer).trail:
        trail.add_forward_pass(forward.model, received, forward.result[0])


@PATCH.observes(events.LOSS.after)
def keep_the_loss(loss: events.TrainerCall) -> None:
    if trail := run_state.of(loss.trainer).trail:
        trail.add_loss(loss.result)


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def track_drawn_rows(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: object) -> T:
    return original(self, dataset, _RECORDER.wrap_sampler(batch_sampler))


@PATCH.observes(events.DRAW.during)
def note_each_batch(draw: events.Draw) -> Iterator[None]:
    yield from _RECORDER.record_draw(draw)
