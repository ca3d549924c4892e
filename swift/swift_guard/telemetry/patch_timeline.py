"""timeline: record where a run's time went, over all its launches.

Upstream: `PrintCallback.on_log` appends a line to logging.jsonl every `--logging_steps` steps. The line's elapsed time
counts from the start of training in the current launch.

Problem: that log has nothing on start-up, data preparation, saves or restarts. A user cannot see how much time they
took, or how much training a failure threw away.

Fix: the last rank records each of these events, and a thread appends them to swift_guard_timeline.jsonl.
`swift-guard report` reads that file.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.common import merging, prefixes, run_state
from swift_guard.patching import Patch, events
from swift_guard.run import timeline
from swift_guard.telemetry.meter import EVALUATION, SAVE
from swift_guard.upstream import Trainer

PATCH = Patch(
    group='convenience',
    fault="Nothing records where a run's time went, or how much training was lost in a restart.",
    retire_when="ms-swift records where a run's time goes.",
    requires={'throughput': 'it measures the steps'},
)

# The exit codes of a job that was stopped on purpose: by `sys.exit()`, or by SIGTERM.
_STOP_CODES = (0, None, 128 + signal.SIGTERM)


@contextmanager
def _timed_event(event: str, **facts: object) -> Iterator[None]:
    """Record the block as an event, with its duration. Nothing is recorded if the block raises."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    timeline.note(event, seconds=round(seconds, 4), **facts)


@PATCH.observes(events.RUN.during)
def record_start_and_end(run: events.PipelineCall) -> Iterator[None]:
    """Open the timeline on the last rank, and close it with the outcome of the launch."""
    if not run.is_megatron_training or not identity.is_last_rank():
        yield
        return
    timeline.begin(run.pipeline.args.output_dir, ranks=identity.world_size())
    outcome = 'failed'
    try:
        yield
        outcome = 'finished'
    except SystemExit as system_exit:
        if system_exit.code in _STOP_CODES:
            outcome = 'stopped'
        raise
    finally:
        timeline.end(outcome)


@PATCH.observes(events.DATA.during)
def record_data_preparation(call: events.PipelineCall) -> Iterator[None]:
    with _timed_event('data'):
        yield


@PATCH.observes(events.READY.after)
def record_end_of_start_up(ready: events.Ready) -> None:
    """Record the step at which training begins, and the facts that the report's advice needs."""
    trainer = ready.trainer
    state = run_state.of(trainer)
    # The output layer's share of the FLOPs tells the report what SWIFT_GUARD_LEAN_HEAD could save.
    head_share = 0.0
    if state.meter and not settings.LEAN_HEAD.get():
        head_share = state.meter.model.head / state.meter.model.token
    timeline.note(
        'ready',
        step=trainer.state.iteration,
        last_step=trainer.args.train_iters,
        balanced=state.balance is not None,
        head_share=round(head_share, 4),
        can_share_prefixes=prefixes.obstacle_in_flags(trainer.args, trainer.config) is None,
    )


@PATCH.observes(events.STEP.after)
def record_step(step: events.Step) -> None:
    meter = run_state.of(step.trainer).meter
    if meter:
        timeline.note('step', step=step.number, data_wait=round(meter.step.data_wait, 4))


@PATCH.observes(events.EVALUATE.during)
def record_evaluation(call: events.TrainerCall) -> Iterator[None]:
    with _timed_event(EVALUATION, step=call.trainer.state.iteration):
        yield


@PATCH.observes(events.SAVE.during)
def record_save(call: events.TrainerCall) -> Iterator[None]:
    trainer = call.trainer
    with _timed_event(SAVE, step=trainer.state.iteration, avoidable_merge=_has_avoidable_merge(trainer)):
        yield


def _has_avoidable_merge(trainer: Trainer) -> bool:
    """Return whether this save writes a merged copy that SWIFT_GUARD_MERGE=last-and-best would leave out."""
    if not identity.is_last_rank() or settings.MERGE.is_changed():
        return False
    if merging.is_last_save(trainer) or merging.is_best_save(trainer):
        return False
    return merging.obstacle(trainer) is None
