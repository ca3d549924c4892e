"""throughput: log tokens per second, MFU, the wait for data and a better estimate of the time left.

Upstream: `PrintCallback.on_log` logs the elapsed time divided by the number of steps, and derives `remaining_time` from
that mean.

Problem: seconds per step cannot be compared between jobs with different batches. The mean also contains the saves and
evaluations so far, so one early save makes `remaining_time` far too long.

Fix: count each batch on the host as the trainer fetches it, time steps, saves and evaluations separately, and add the
resulting metrics to upstream's own log.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from swift_guard import settings
from swift_guard.common import arithmetic, run_state
from swift_guard.log import duration
from swift_guard.patching import Patch, events
from swift_guard.telemetry import log_metrics
from swift_guard.telemetry.meter import EVALUATION, LOG, SAVE, Meter
from swift_guard.telemetry.replica_counts import ReplicaCounts
from swift_guard.upstream import TRAINER, Json, Original, Trainer, swift

PATCH = Patch(
    group='convenience',
    fault='The log does not show tokens per second, MFU or the time spent waiting for data. The estimate of the time '
    'left counts saves and evaluations as step time.',
    report='https://github.com/modelscope/ms-swift/issues/5275',
    retire_when='ms-swift logs its throughput.',
    contract={
        '_log_callback': 'The logs have more keys, such as `tokens` and `eta_seconds`. Their values are all numbers.',
        'call_event': "The callbacks' `on_log` gets the added keys too.",
        'on_log': 'After the call, the dictionary of logs contains the added keys.',
    },
    tuned_by=(settings.PEAK_TFLOPS,),
    needs={TRAINER: '_train_metrics', 'swift.megatron.utils': 'get_padding_to?'},
)


@PATCH.observes(events.READY.after)
def start_measuring(ready: events.Ready) -> None:
    args = ready.trainer.args
    state = run_state.of(ready.trainer)
    multiple = None
    if state.shares_prefixes:
        multiple = swift.megatron.utils.get_padding_to(args) or 1
    model = arithmetic.of(ready.trainer.config)
    state.meter = Meter(model, padding_free=args.padding_free, shares_in_multiples_of=multiple)
    state.replica_counts = ReplicaCounts()


@PATCH.observes(events.STEP.during)
def measure_step(step: events.Step) -> Iterator[None]:
    """Measure a step, and send this replica's counts to the last rank."""
    state = run_state.of(step.trainer)
    if not state.meter or not state.replica_counts:
        yield
        return
    with state.meter.measure_step():
        yield
    state.replica_counts.post(state.meter.steps_done, state.meter.since_launch)


@PATCH.observes(events.FETCH.during)
def count_batch(fetch: events.Fetch) -> Iterator[None]:
    """Add a training batch, and the wait for it, to the current step."""
    start = time.perf_counter()
    yield
    meter = run_state.of(fetch.trainer).meter
    if meter and meter.is_in_step:
        meter.step.data_wait += time.perf_counter() - start
        # Every virtual stage loads the same batches, so only the first one counts them.
        if not fetch.virtual_stage:
            meter.count_batch(fetch.result)


@PATCH.observes(events.LOG.during)
def add_metrics_to_log(log: events.Log) -> Iterator[None]:
    """Add our metrics to the log of a training step. A key that is already there keeps its value."""
    trainer = log.trainer
    state = run_state.of(trainer)
    # Evaluations and callbacks log through the same method, but with another dictionary.
    if not state.meter or not state.replica_counts or log.logs is not trainer._train_metrics:
        yield
        return
    with state.meter.measure_pause(LOG):
        replicas = state.replica_counts.since_last_log(state.meter.steps_done, state.meter.since_launch)
        if replicas and replicas[0].seconds:
            runs_reference = trainer.args.rlhf_type == 'dpo' and state.reference_logps is None
            metrics = log_metrics.compute(trainer, state.meter, replicas, runs_reference=runs_reference)
            for name, value in metrics.items():
                log.logs.setdefault(name, value)
        yield


@PATCH.observer
def _add_readable_eta(logs: Json) -> None:
    if 'eta_seconds' in logs:
        logs.setdefault('eta', duration(logs['eta_seconds']))


@PATCH.wraps('swift.megatron.callbacks.print:PrintCallback.on_log')
def add_eta_to_printed_log(original: Original[None], self: object, logs: Json) -> None:
    """Add `eta`, the time left as text, to the printed log. The earlier callbacks expect numbers, and get no `eta`."""
    _add_readable_eta(logs)
    original(self, logs)


def _measure_pause(trainer: Trainer, kind: str) -> AbstractContextManager[None]:
    meter = run_state.of(trainer).meter
    if meter is None:
        return nullcontext()
    return meter.measure_pause(kind)


@PATCH.observes(events.EVALUATE.during)
def measure_evaluation(call: events.TrainerCall) -> Iterator[None]:
    with _measure_pause(call.trainer, EVALUATION):
        yield


@PATCH.observes(events.SAVE.during)
def measure_save(call: events.TrainerCall) -> Iterator[None]:
    with _measure_pause(call.trainer, SAVE):
        yield


@PATCH.acts(events.TRAIN.during)
def stop_sending_counts(call: events.TrainerCall) -> Iterator[None]:
    """End the thread that sends token counts. Unlike an observer, this also runs after an error in this patch."""
    try:
        yield
    finally:
        replica_counts = run_state.of(call.trainer).replica_counts
        if replica_counts:
            replica_counts.close()
