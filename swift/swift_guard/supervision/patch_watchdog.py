"""End a job that hangs, and say which rank failed first.

ms-swift sets the collective timeout to 208 days. After a crash, every rank prints an error of its own, or none.

Each rank forks a watchdog process. The observers here tell it, through shared memory, what the rank is doing.
"""

from collections.abc import Iterator

from swift_guard import settings
from swift_guard.patching import Patch, events
from swift_guard.run import phases
from swift_guard.supervision import rank_monitor, samples
from swift_guard.upstream import TRAINER, Dataset, Original, T, Trainer

PATCH = Patch(
    group='supervision',
    fault='A hung job waits in silence for 208 days, and a crash leaves every rank with an error of its own or none, '
    'so nobody can tell which one failed.',
    report='https://github.com/modelscope/ms-swift/issues/8081',
    retire_when='ms-swift detects hangs and reports the first failure.',
    contract={
        'DataLoader.batch_sampler': 'The sampler is a proxy, which passes attributes and `isinstance` on to the real '
        'sampler.'
    },
    stops_job='No rank makes progress for `SWIFT_GUARD_HANG_TIMEOUT`, or another rank has failed.',
    tuned_by=(settings.HANG_TIMEOUT,),
    when_observer_fails=rank_monitor.stop_detecting_hangs,
)

_RECORDER = samples.Recorder(active_with_watchdog=True)


@PATCH.observes(events.COMMAND.during)
def watch_from_the_start(command: events.Call) -> Iterator[None]:
    """Start before the flags are parsed, because that already joins the process group, where jobs can hang too."""
    with rank_monitor.watched():
        yield


@PATCH.observes(events.RUN.during)
def watch_the_run(run: events.PipelineCall) -> Iterator[None]:
    if not run.is_megatron_training:
        yield
        return
    with rank_monitor.watched():
        if rank_monitor.shared:
            rank_monitor.shared.write('output_dir', run.pipeline.args.output_dir)
        rank_monitor.enter(phases.PREPARING)
        yield


@PATCH.observes(events.CONSTRUCT.before)
def loading(call: events.TrainerCall) -> None:
    rank_monitor.enter(phases.LOADING)


@PATCH.observes(events.TRAIN.during)
def training(call: events.TrainerCall) -> Iterator[None]:
    rank_monitor.enter(phases.FIRST_STEP)
    with rank_monitor.noting_errors():
        yield


@PATCH.observes(events.ITERATION.during)
def stepping(call: events.TrainerCall) -> Iterator[None]:
    if rank_monitor.shared:
        rank_monitor.shared.step = call.trainer.state.iteration + 1
    samples.show()
    yield
    rank_monitor.enter(phases.TRAINING)


@PATCH.observes(events.EVALUATE.during)
def evaluating(call: events.TrainerCall) -> Iterator[None]:
    samples.show()
    with rank_monitor.phase(phases.EVALUATING):
        yield


@PATCH.observes(events.SAVE.during)
def saving(call: events.TrainerCall) -> Iterator[None]:
    samples.show()
    with rank_monitor.phase(phases.SAVING):
        yield


@PATCH.observes(events.CALLBACK.during)
def calling_back(call: events.TrainerCall) -> Iterator[None]:
    """Count any I/O as progress here. A callback that uploads a checkpoint runs no micro-batches."""
    if not rank_monitor.shared or rank_monitor.shared.read('phase') not in phases.STEADY:
        yield
        return
    with rank_monitor.phase(phases.IN_A_CALLBACK):
        yield


@PATCH.observes(events.FINISH.before)
def finishing(call: events.TrainerCall) -> None:
    rank_monitor.enter(phases.FINISHING)


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def track_drawn_rows(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: object) -> T:
    return original(self, dataset, _RECORDER.wrap_sampler(batch_sampler))


@PATCH.observes(events.DRAW.during)
def show_each_batch(draw: events.Draw) -> Iterator[None]:
    yield from _RECORDER.record_draw(draw)
