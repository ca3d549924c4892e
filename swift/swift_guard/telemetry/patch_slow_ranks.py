"""Name the rank that slows a job down, and the cause.

Ranks wait for each other in every step, so ms-swift's log shows the same step time on all of them.

We time the parts of each step with device events, which need no sync. A thread sends the times to the last rank.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar

from swift_guard.cluster import connections
from swift_guard.common import run_state
from swift_guard.common.timing import Layout
from swift_guard.patching import Patch, events
from swift_guard.telemetry import stopwatch
from swift_guard.telemetry.comparison import OUTSIDE, SIZES, Place
from swift_guard.telemetry.exchange import Exchange
from swift_guard.upstream import ROLLOUT_METHODS, Model, Trainer, mpu

PATCH = Patch(
    group='convenience',
    fault='One slow rank sets the pace of all, and nothing says which one it is, or why.',
    retire_when="ms-swift compares its ranks' work.",
    contract={
        'Module.forward': 'The model, its decoder and its first attention kernel have forward hooks, which return '
        'nothing.'
    },
    requires={'throughput': "it counts each rank's tokens"},
)

_watch: ContextVar[stopwatch.Stopwatch | None] = ContextVar('watch', default=None)


def _kind(layer: Model) -> str:
    return ' '.join(type(getattr(layer, part, layer)).__name__ for part in ('self_attention', 'mlp'))


def _place(trainer: Trainer) -> Place:
    networks = (getattr(model, 'language_model', model) for model in trainer.unwrapped_models)
    layers = [_kind(layer) for each in networks for layer in getattr(getattr(each, 'decoder', None), 'layers', ())]
    layout, stage = (
        Layout.of(trainer.args, bool(trainer.config.num_moe_experts)),
        mpu.get_pipeline_model_parallel_rank(),
    )
    return Place(
        socket.gethostname(), stage, stage * layout.lanes + mpu.get_data_parallel_rank() // layout.peers, layers
    )


@PATCH.observer
def _run_module_hook(method: Callable[..., None], *arguments: str) -> None:
    method(*arguments)


def _timing(part: str) -> AbstractContextManager[None]:
    watch = _watch.get()
    return watch.timing(part) if watch else nullcontext()


@PATCH.observes(events.TRAIN.during)
def compare_while_training(call: events.TrainerCall) -> Iterator[None]:
    trainer = call.trainer
    # A rollout's work is not in these passes, and a captured graph takes no hooks.
    if trainer.args.rlhf_type in ROLLOUT_METHODS or getattr(trainer.config, 'cuda_graph_impl', 'none') != 'none':
        yield
        return
    if not connections.have_room_for(connections.SLOW_RANKS):
        yield
        return
    with ExitStack() as stack:
        exchange = Exchange(_place(trainer), trainer.args.output_dir)
        stack.callback(exchange.close)
        run_state.of(trainer).exchange = exchange
        watch = stopwatch.Stopwatch(_run_module_hook)
        stack.callback(watch.unwatch)
        watch.watch([*trainer.unwrapped_models, *getattr(trainer, 'ref_models', ())])
        stack.callback(_watch.reset, _watch.set(watch))
        yield


@PATCH.observes(events.STEP.during)
def time_the_parts(step: events.Step) -> Iterator[None]:
    watch = _watch.get()
    state = run_state.of(step.trainer)
    if not watch or not state.meter or not state.exchange:
        yield
        return
    watch.begin_step()
    yield
    times = watch.end_step()
    if times:
        times.update({name: getattr(state.meter.step, name) for name in (*SIZES, OUTSIDE)})
    state.exchange.add(step.number, times, last=step.number >= step.trainer.args.train_iters)


@PATCH.observes(events.FORWARD.during)
def time_the_forward_pass(forward: events.Forward) -> Iterator[None]:
    with _timing(stopwatch.AROUND):
        yield


@PATCH.observes(events.FETCH.during)
def time_the_loader(fetch: events.Fetch) -> Iterator[None]:
    with _timing(stopwatch.DATA):
        yield


@PATCH.observes(events.BACKWARD.during)
def time_the_backward_pass(call: events.Call) -> Iterator[None]:
    with _timing(stopwatch.BACKWARD):
        yield
