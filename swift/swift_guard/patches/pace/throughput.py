from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from swift_guard import arithmetic, settings
from swift_guard.log import duration
from swift_guard.pace import figures
from swift_guard.pace.meter import EVALUATION, LOG, SAVE, Meter
from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, Batch, Dataset, Json, Original, T, Trainer

PATCH = Patch(
    group='convenience',
    fault='The log has no tokens a second, MFU or time spent waiting for data, and a save stretches its estimate of '
    'the time left as if every step had one.',
    report='https://github.com/modelscope/ms-swift/issues/5275',
    retire_when='ms-swift logs its throughput.',
    tuned_by=(settings.PEAK_TFLOPS,),
    needs={TRAINER: '_train_metrics'},
    outside={
        'precompute-reference': "the reference's pass is no part of the first step",
        'whole-checkpoints': 'all of a save counts',
    },
)


def meter_of(trainer: Trainer) -> Meter | None:
    return getattr(trainer, 'swift_guard_meter', None)


def _pause(trainer: Trainer, kind: str) -> AbstractContextManager[None]:
    return meter.pause(kind) if (meter := meter_of(trainer)) else nullcontext()


@PATCH.wraps(f'{TRAINER}.setup_training')
def start_the_clock(original: Original[T], self: Trainer, train_dataset: Dataset, val_dataset: Dataset) -> T:
    iterators = original(self, train_dataset, val_dataset)
    self.swift_guard_meter = Meter(arithmetic.of(self.config))
    return iterators


@PATCH.wraps(f'{TRAINER}.train_step')
def measure_the_step(original: Original[T], self: Trainer, train_data_iterator: object) -> T:
    with meter.stepping() if (meter := meter_of(self)) else nullcontext():
        return original(self, train_data_iterator)


@PATCH.wraps(f'{TRAINER}.get_batch')
def count_the_batch(
    original: Original[T], self: Trainer, data_iterator: Iterator[Batch], vp_stage: int | None = None
) -> T:
    if (meter := meter_of(self)) and meter.in_a_step:  # each virtual stage loads the same batches
        data_iterator = meter.counted(data_iterator, counting=not vp_stage)
    return original(self, data_iterator, vp_stage)


@PATCH.wraps(f'{TRAINER}.on_log')
def add_the_figures(original: Original[None], self: Trainer, logs: Json, prefix: str = '') -> None:
    # A callback may log figures of its own on one rank, where the others would not join a collective.
    if logs is not self._train_metrics or not (meter := meter_of(self)):
        return original(self, logs, prefix)
    with meter.pause(LOG):
        added = figures.of_the_log(self, meter, logs.get('n_steps', 1))
        logs.update({name: value for name, value in added.items() if name not in logs})  # a plugin's own stay
        original(self, logs, prefix)


@PATCH.wraps('swift.megatron.callbacks.print:PrintCallback.on_log')
def spell_out_the_time_left(original: Original[None], self: object, logs: Json) -> None:
    """Only here, because the callbacks that run before this one expect numbers."""
    if 'eta_seconds' in logs:
        logs.setdefault('eta', duration(logs['eta_seconds']))
    original(self, logs)


@PATCH.wraps(f'{TRAINER}.evaluate')
def time_the_evaluation(original: Original[T], self: Trainer, val_data_iterator: object) -> T:
    with _pause(self, EVALUATION):
        return original(self, val_data_iterator)


@PATCH.wraps(f'{TRAINER}.save_checkpoint')
def time_the_save(original: Original[None], self: Trainer) -> None:
    with _pause(self, SAVE):
        original(self)
