"""slow-ranks: name the rank that slows a job down, and the cause.

Upstream: `PrintCallback.on_log` logs one mean step time for the entire job.

Problem: ranks wait for each other in every step, so they all have the same step time. One slow device or data loader
slows down the job, and the log does not show which one it is.

Fix: each rank times the parts of its steps with device events, which need no sync. A thread sends the times to the last
rank, which compares them and warns.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar

from swift_guard.cluster import connections
from swift_guard.common import run_state
from swift_guard.common.timing import Layout
from swift_guard.patching import Patch, events
from swift_guard.telemetry import step_timer
from swift_guard.telemetry.comparison import BETWEEN_STEPS, WORK_SIZES, RankInfo
from swift_guard.telemetry.exchange import StepTimeExchange
from swift_guard.upstream import ROLLOUT_METHODS, Model, Trainer, mpu

PATCH = Patch(
    group='convenience',
    fault='One slow rank slows down all ranks, and the log does not show which rank it is, or why.',
    retire_when="ms-swift compares its ranks' step times.",
    contract={
        'Module.forward': 'The model, its decoder and its first attention kernel have forward hooks, which return '
        'nothing.'
    },
    requires={'throughput': "it counts each rank's tokens"},
)

# The timer of the current training, or None if the ranks are not compared.
_timer: ContextVar[step_timer.StepPartTimer | None] = ContextVar('timer', default=None)


def _layer_kind(layer: Model) -> str:
    """Describe a layer by the classes of its attention and its MLP. Layers of the same kind have the same work."""
    attention = getattr(layer, 'self_attention', layer)
    mlp = getattr(layer, 'mlp', layer)
    return f'{type(attention).__name__} {type(mlp).__name__}'


def _describe_this_rank(trainer: Trainer) -> RankInfo:
    """Return this rank's host, its pipeline stage, the number of its TP, CP or EP group, and its kinds of layers."""
    layer_kinds = []
    for model in trainer.unwrapped_models:
        language_model = getattr(model, 'language_model', model)
        decoder = getattr(language_model, 'decoder', None)
        for layer in getattr(decoder, 'layers', ()):
            layer_kinds.append(_layer_kind(layer))

    layout = Layout.of(trainer.args, has_experts=bool(trainer.config.num_moe_experts))
    stage = mpu.get_pipeline_model_parallel_rank()
    group_in_stage = mpu.get_data_parallel_rank() // layout.peers
    group = stage * layout.peer_groups + group_in_stage
    return RankInfo(socket.gethostname(), stage, group, layer_kinds)


def _can_compare_ranks(trainer: Trainer) -> bool:
    """Return whether this job's steps can be timed, and their times be sent."""
    if trainer.args.rlhf_type in ROLLOUT_METHODS:  # generation happens outside the passes that are timed
        return False
    if getattr(trainer.config, 'cuda_graph_impl', 'none') != 'none':  # a captured graph does not run module hooks
        return False
    return connections.have_room_for(connections.SLOW_RANKS)


@PATCH.observer
def _run_module_hook(method: Callable[..., None], *arguments: str) -> None:
    """Run one of the timer's module hooks as an observer, so that its errors do not reach the forward pass."""
    method(*arguments)


def _timing(part: str) -> AbstractContextManager[None]:
    timer = _timer.get()
    if timer is None:
        return nullcontext()
    return timer.timing(part)


@PATCH.observes(events.TRAIN.during)
def compare_ranks_while_training(call: events.TrainerCall) -> Iterator[None]:
    """Start to time each step and to send the times to the last rank. Stop both when training ends."""
    trainer = call.trainer
    if not _can_compare_ranks(trainer):
        yield
        return
    with ExitStack() as cleanup:
        exchange = StepTimeExchange(_describe_this_rank(trainer), trainer.args.output_dir)
        cleanup.callback(exchange.close)
        run_state.of(trainer).step_time_exchange = exchange

        timer = step_timer.StepPartTimer(_run_module_hook)
        cleanup.callback(timer.remove_hooks)
        timer.add_hooks([*trainer.unwrapped_models, *getattr(trainer, 'ref_models', ())])
        token = _timer.set(timer)
        cleanup.callback(_timer.reset, token)
        yield


@PATCH.observes(events.STEP.during)
def time_step(step: events.Step) -> Iterator[None]:
    """Time the parts of a step, and send the times to the last rank, together with the size of the step's work."""
    timer = _timer.get()
    state = run_state.of(step.trainer)
    if not timer or not state.meter or not state.step_time_exchange:
        yield
        return
    timer.begin_step()
    yield
    values = timer.end_step()
    if values:
        for name in (*WORK_SIZES, BETWEEN_STEPS):
            values[name] = getattr(state.meter.step, name)
    is_last_step = step.number >= step.trainer.args.train_iters
    state.step_time_exchange.add(step.number, values, is_last_step=is_last_step)


@PATCH.observes(events.FORWARD.during)
def time_forward_pass(forward: events.Forward) -> Iterator[None]:
    with _timing(step_timer.AROUND_MODEL):
        yield


@PATCH.observes(events.FETCH.during)
def time_data_loader(fetch: events.Fetch) -> Iterator[None]:
    with _timing(step_timer.DATA):
        yield


@PATCH.observes(events.BACKWARD.during)
def time_backward_pass(call: events.Call) -> Iterator[None]:
    with _timing(step_timer.BACKWARD):
        yield
