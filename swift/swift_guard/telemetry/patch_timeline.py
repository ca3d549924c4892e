"""Record where a run's time went, over all its launches.

ms-swift's log has a line only every `--logging_steps`, and nothing on start-up, saves or restarts.

The last rank notes each event, and a thread appends it to the timeline file. `swift-guard report` reads that file.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.common import run_state
from swift_guard.patching import Patch, events
from swift_guard.run import timeline
from swift_guard.telemetry.meter import EVALUATION, SAVE

PATCH = Patch(
    group='convenience',
    fault="Nothing records where a run's time went, or how much of it a restart threw away.",
    retire_when='ms-swift keeps such a record.',
    requires={'throughput': 'it measures the steps'},
)


@contextmanager
def _noted(event: str, **facts: object) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timeline.note(event, seconds=round(time.perf_counter() - start, 4), **facts)


@PATCH.observes(events.RUN.during)
def note_the_start_and_the_end(run: events.PipelineCall) -> Iterator[None]:
    if not run.is_megatron_training or not identity.is_last_rank():
        yield
        return
    timeline.begin(run.pipeline.args.output_dir, ranks=identity.world_size())
    outcome = 'failed'
    try:
        yield
        outcome = 'finished'
    except SystemExit as leaving:
        if leaving.code in (0, None, 128 + signal.SIGTERM):
            outcome = 'stopped'
        raise
    finally:
        timeline.end(outcome)


@PATCH.observes(events.DATA.during)
def note_the_preparation(call: events.PipelineCall) -> Iterator[None]:
    with _noted('data'):
        yield


@PATCH.observes(events.READY.after)
def note_the_first_step(ready: events.Ready) -> None:
    trainer = ready.trainer
    state = run_state.of(trainer)
    head_share = 0.0
    if state.meter and not settings.LEAN_HEAD.get():
        head_share = state.meter.model.head / state.meter.model.token
    timeline.note(
        'ready',
        step=trainer.state.iteration,
        last_step=trainer.args.train_iters,
        balanced=state.balance is not None,
        head_share=round(head_share, 4),
    )


@PATCH.observes(events.STEP.after)
def note_the_step(step: events.Step) -> None:
    if meter := run_state.of(step.trainer).meter:
        timeline.note('step', step=step.number, data_wait=round(meter.step.data_wait, 4))


@PATCH.observes(events.EVALUATE.during)
def note_the_evaluation(call: events.TrainerCall) -> Iterator[None]:
    with _noted(EVALUATION, step=call.trainer.state.iteration):
        yield


@PATCH.observes(events.SAVE.during)
def note_the_save(call: events.TrainerCall) -> Iterator[None]:
    with _noted(SAVE, step=call.trainer.state.iteration):
        yield
