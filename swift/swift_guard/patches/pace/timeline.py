import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from swift_guard import settings, timeline
from swift_guard.cluster import identity
from swift_guard.pace.meter import EVALUATION, SAVE
from swift_guard.patches.pace import throughput
from swift_guard.patching import Patch
from swift_guard.upstream import PIPELINE, TRAINER, Dataset, Original, Pipeline, T, Trainer

PATCH = Patch(
    group='convenience',
    fault="Nothing records where a run's time went, or how much of it a restart threw away.",
    retire_when='ms-swift keeps such a record.',
    requires={throughput.PATCH: 'it measures the steps'},
    needs={'swift.megatron.pipelines.train.sft:MegatronSft': 'prepare_trainer'},
    outside={
        'throughput': 'a step is noted once it has been measured',
        'dataset-once': 'the wait for the preparing rank counts too',
    },
)


@contextmanager
def _noted(event: str, **facts: object) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timeline.note(event, seconds=round(time.perf_counter() - start, 4), **facts)


@PATCH.wraps('swift.pipelines.base:SwiftPipeline.main')
def note_the_start_and_the_end(original: Original[T], self: Pipeline) -> T:
    if not hasattr(self, 'prepare_trainer') or identity.rank() != identity.world_size() - 1:
        return original(self)
    timeline.begin(self.args.output_dir, ranks=identity.world_size())
    outcome = 'failed'
    try:
        result = original(self)
        outcome = 'finished'
    except SystemExit as leaving:
        outcome = 'stopped' if leaving.code in (0, None, 128 + signal.SIGTERM) else outcome
        raise
    finally:
        timeline.end(outcome)
    return result


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def note_the_preparation(original: Original[T], self: Pipeline) -> T:
    with _noted('data'):
        return original(self)


@PATCH.wraps(f'{TRAINER}.setup_training')
def note_the_first_step(original: Original[T], self: Trainer, train_dataset: Dataset, val_dataset: Dataset) -> T:
    iterators, meter = original(self, train_dataset, val_dataset), throughput.meter_of(self)
    head_share = meter.model.head / meter.model.token if meter and not settings.LEAN_HEAD.get() else 0
    balanced = bool(getattr(self, 'swift_guard_balance', None))
    facts = {'last_step': self.args.train_iters, 'balanced': balanced, 'head_share': round(head_share, 4)}
    timeline.note('ready', step=self.state.iteration, **facts)
    return iterators


@PATCH.wraps(f'{TRAINER}.train_step')
def note_the_step(original: Original[T], self: Trainer, train_data_iterator: object) -> T:
    result = original(self, train_data_iterator)
    if meter := throughput.meter_of(self):
        timeline.note('step', step=self.state.iteration + 1, data_wait=round(meter.step.data_wait, 4))
    return result


@PATCH.wraps(f'{TRAINER}.evaluate')
def note_the_evaluation(original: Original[T], self: Trainer, val_data_iterator: object) -> T:
    with _noted(EVALUATION, step=self.state.iteration):
        return original(self, val_data_iterator)


@PATCH.wraps(f'{TRAINER}.save_checkpoint')
def note_the_save(original: Original[None], self: Trainer) -> None:
    with _noted(SAVE, step=self.state.iteration):
        original(self)
