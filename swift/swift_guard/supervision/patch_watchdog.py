"""watchdog: end a job that hangs or has lost a rank, and say which rank caused it.

Upstream: `init_process_group` gets `--ddp_timeout`, whose default is 18,000,000 s, or 208 days. Nothing else watches
the ranks.

Problem: a hung job waits for that long and prints nothing. After a crash, every rank prints a different error or no
error, so the user cannot tell which rank failed first.

Fix: each rank forks a watchdog process. The observers in this file tell it, through shared memory, which phase and
step the rank is in and which samples it has loaded. After a hang or a crash, the watchdogs compare their ranks, write
one report and end the job.
"""

import json
from collections.abc import Iterator

from swift_guard import settings
from swift_guard.common import run_state
from swift_guard.patching import Patch, events
from swift_guard.run import phases
from swift_guard.supervision import rank_monitor, samples
from swift_guard.upstream import TRAINER, Dataset, Original, T, Trainer

PATCH = Patch(
    group='supervision',
    fault='A hung job waits for 208 days and prints nothing. After a crash, every rank prints a different error or no '
    'error, so it is unclear which rank failed first.',
    report='https://github.com/modelscope/ms-swift/issues/8081',
    retire_when='ms-swift detects hangs and reports the first failure.',
    contract={
        'DataLoader.batch_sampler': 'The sampler is a proxy, which passes attributes and `isinstance` on to the real '
        'sampler.'
    },
    stops_job='No rank makes progress for `SWIFT_GUARD_HANG_TIMEOUT` seconds, or one rank has failed.',
    tuned_by=(settings.HANG_TIMEOUT,),
    when_observer_fails=rank_monitor.stop_detecting_hangs,
)

_RECORDER = samples.Recorder(active_with_watchdog=True)


@PATCH.observes(events.COMMAND.during)
def watch_command(command: events.Call) -> Iterator[None]:
    """Start the watchdog before the flags are parsed. Parsing them joins the process group, which can already hang."""
    with rank_monitor.watched():
        yield


@PATCH.observes(events.RUN.during)
def watch_run(run: events.PipelineCall) -> Iterator[None]:
    """Tell the watchdog where to save its reports. Also start it, for a program that creates the pipeline itself."""
    if not run.is_megatron_training:
        yield
        return
    with rank_monitor.watched():
        if rank_monitor.shared:
            rank_monitor.shared.write('output_dir', run.pipeline.args.output_dir)
        rank_monitor.enter_phase(phases.PREPARING)
        yield


@PATCH.observes(events.CONSTRUCT.before)
def record_model_loading(call: events.TrainerCall) -> None:
    rank_monitor.enter_phase(phases.LOADING)


@PATCH.observes(events.TRAIN.during)
def record_training(call: events.TrainerCall) -> Iterator[None]:
    """Pass an error from training to the watchdog, before ms-swift's clean-up code can replace it or hang."""
    rank_monitor.enter_phase(phases.FIRST_STEP)
    with rank_monitor.recording_errors():
        yield


@PATCH.observes(events.ITERATION.during)
def record_step(call: events.TrainerCall) -> Iterator[None]:
    if rank_monitor.shared:
        rank_monitor.shared.step = call.trainer.state.iteration + 1
        keeper = run_state.of(call.trainer).keeper
        if keeper and keeper.budget.is_ready:
            rank_monitor.shared.write('kept_activations', json.dumps(keeper.spending.as_json()))
    samples.clear()
    yield
    rank_monitor.enter_phase(phases.TRAINING)  # this ends the phase of the first step


@PATCH.observes(events.EVALUATE.during)
def record_evaluation(call: events.TrainerCall) -> Iterator[None]:
    samples.clear()
    with rank_monitor.phase(phases.EVALUATING):
        yield


@PATCH.observes(events.SAVE.during)
def record_save(call: events.TrainerCall) -> Iterator[None]:
    samples.clear()
    with rank_monitor.phase(phases.SAVING):
        yield


@PATCH.observes(events.CALLBACK.during)
def record_callback(call: events.TrainerCall) -> Iterator[None]:
    """Switch to a phase in which I/O counts as progress. A callback that uploads a checkpoint runs no micro-batches."""
    if not rank_monitor.shared or rank_monitor.shared.read('phase') not in phases.STEADY:
        yield
        return
    with rank_monitor.phase(phases.IN_A_CALLBACK):
        yield


@PATCH.observes(events.FINISH.before)
def record_end_of_training(call: events.TrainerCall) -> None:
    rank_monitor.enter_phase(phases.FINISHING)


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def track_drawn_rows(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: object) -> T:
    return original(self, dataset, _RECORDER.wrap_sampler(batch_sampler))


@PATCH.observes(events.DRAW.during)
def show_each_batch(draw: events.Draw) -> Iterator[None]:
    """Show each micro-batch to the watchdog, which counts it as progress and names its samples in a report."""
    yield from _RECORDER.record_draw(draw)
