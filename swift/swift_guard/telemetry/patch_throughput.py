"""Log tokens per second, MFU, the wait for data and a better estimate of the time left.

ms-swift logs only the mean seconds per step, in which saves and evaluations count as if every step had one.

We count each batch on the host as the trainer fetches it, and add the figures to upstream's own log.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from swift_guard import settings
from swift_guard.common import arithmetic, run_state
from swift_guard.log import duration
from swift_guard.patching import Patch, events
from swift_guard.telemetry import figures
from swift_guard.telemetry.meter import EVALUATION, LOG, SAVE, Meter
from swift_guard.telemetry.totals import Totals
from swift_guard.upstream import TRAINER, Json, Original, Trainer

PATCH = Patch(
    group='convenience',
    fault='The log has no tokens a second, MFU or time spent waiting for data, and a save stretches its estimate of '
    'the time left as if every step had one.',
    report='https://github.com/modelscope/ms-swift/issues/5275',
    retire_when='ms-swift logs its throughput.',
    contract={
        '_log_callback': 'The logs have more keys, all with numbers, such as `tokens` and `eta_seconds`.',
        'call_event': '`on_log` gets those keys too.',
        'on_log': 'The dictionary has those keys after the call.',
    },
    tuned_by=(settings.PEAK_TFLOPS,),
    needs={TRAINER: '_train_metrics'},
)


@PATCH.observes(events.READY.after)
def start_the_clock(ready: events.Ready) -> None:
    state = run_state.of(ready.trainer)
    state.meter = Meter(arithmetic.of(ready.trainer.config))
    state.totals = Totals()


@PATCH.observes(events.STEP.during)
def measure_the_step(step: events.Step) -> Iterator[None]:
    state = run_state.of(step.trainer)
    if not state.meter or not state.totals:
        yield
        return
    with state.meter.stepping():
        yield
    state.totals.post(state.meter.steps, state.meter.since_launch)


@PATCH.observes(events.FETCH.during)
def count_the_batch(fetch: events.Fetch) -> Iterator[None]:
    start = time.perf_counter()
    yield
    meter = run_state.of(fetch.trainer).meter
    if meter and meter.in_a_step:
        meter.step.data_wait += time.perf_counter() - start
        if not fetch.virtual_stage:  # each virtual stage loads the same batches
            meter.count(fetch.result)


@PATCH.observes(events.LOG.during)
def add_the_figures(log: events.Log) -> Iterator[None]:
    trainer = log.trainer
    state = run_state.of(trainer)
    # Evaluations and callbacks log through the same method.
    if not state.meter or not state.totals or log.logs is not trainer._train_metrics:
        yield
        return
    with state.meter.pause(LOG):
        replicas = state.totals.since_last_log(state.meter.steps, state.meter.since_launch)
        if replicas and replicas[0].seconds:
            runs_reference = trainer.args.rlhf_type == 'dpo' and state.reference_logps is None
            added = figures.of_the_log(trainer, state.meter, replicas, runs_reference=runs_reference)
            log.logs.update({name: value for name, value in added.items() if name not in log.logs})
        yield


@PATCH.observer
def _spell_out_the_time_left(logs: Json) -> None:
    if 'eta_seconds' in logs:
        logs.setdefault('eta', duration(logs['eta_seconds']))


@PATCH.wraps('swift.megatron.callbacks.print:PrintCallback.on_log')
def add_text_to_the_printed_log(original: Original[None], self: object, logs: Json) -> None:
    """Add text only here, because the callbacks that run before this one expect numbers."""
    _spell_out_the_time_left(logs)
    original(self, logs)


def _pause(trainer: Trainer, kind: str) -> AbstractContextManager[None]:
    meter = run_state.of(trainer).meter
    return meter.pause(kind) if meter else nullcontext()


@PATCH.observes(events.EVALUATE.during)
def time_the_evaluation(call: events.TrainerCall) -> Iterator[None]:
    with _pause(call.trainer, EVALUATION):
        yield


@PATCH.observes(events.SAVE.during)
def time_the_save(call: events.TrainerCall) -> Iterator[None]:
    with _pause(call.trainer, SAVE):
        yield


@PATCH.acts(events.TRAIN.during)
def end_the_posting(call: events.TrainerCall) -> Iterator[None]:
    """End the background thread. This is no observer, so that it also runs after an observer has failed."""
    try:
        yield
    finally:
        if totals := run_state.of(call.trainer).totals:
            totals.close()
