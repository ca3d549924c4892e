import socket
from collections.abc import Iterator
from contextvars import ContextVar

from swift_guard.balance.timing import Layout
from swift_guard.cluster import connections
from swift_guard.pace import stopwatch
from swift_guard.pace.comparison import OUTSIDE, SIZES, Place
from swift_guard.pace.exchange import Exchange
from swift_guard.patches.pace import throughput
from swift_guard.patching import Patch, swapped
from swift_guard.upstream import TRAINER, Batch, Dataset, Model, Original, T, Trainer, mpu

PATCH = Patch(
    group='convenience',
    fault='One slow rank sets the pace of all, and nothing says which one it is, or why.',
    retire_when="ms-swift compares its ranks' work.",
    requires={throughput.PATCH: "it counts each rank's tokens"},
    swaps={TRAINER: 'forward_step'},
    outside={
        'throughput': "a step's counts are read once it has been measured",
        'watchdog': 'an error is noted before the last times are waited for',
    },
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


@PATCH.wraps(f'{TRAINER}.train')
def compare_while_training(
    original: Original[None], self: Trainer, train_dataset: Dataset, val_dataset: Dataset
) -> None:
    # A rollout's work is not in these passes, and a captured graph takes no hooks.
    if self.args.rlhf_type in ('grpo', 'gkd') or getattr(self.config, 'cuda_graph_impl', 'none') != 'none':
        return original(self, train_dataset, val_dataset)
    if not connections.have_room_for(connections.SLOW_RANKS):
        return original(self, train_dataset, val_dataset)
    watch, exchange = stopwatch.Stopwatch(), Exchange(_place(self), self.args.output_dir)
    watch.watch([*self.unwrapped_models, *getattr(self, 'ref_models', ())])
    self.swift_guard_exchange, token = exchange, _watch.set(watch)
    try:
        original(self, train_dataset, val_dataset)
    finally:
        _watch.reset(token)
        watch.unwatch()
        exchange.close()


@PATCH.wraps(f'{TRAINER}.train_step')
def time_the_parts(original: Original[T], self: Trainer, train_data_iterator: object) -> T:
    if not (watch := _watch.get()) or not (meter := throughput.meter_of(self)):
        return original(self, train_data_iterator)
    watch.begin_step()
    with swapped(self, forward_step=watch.timed(stopwatch.AROUND, self.forward_step)):
        result = original(self, train_data_iterator)
    counts, step = {name: getattr(meter.step, name) for name in (*SIZES, OUTSIDE)}, self.state.iteration + 1
    parts = watch.end_step()
    self.swift_guard_exchange.add(step, parts and {**parts, **counts}, last=step >= self.args.train_iters)
    return result


@PATCH.wraps(f'{TRAINER}.get_batch')
def time_the_loader(
    original: Original[T], self: Trainer, data_iterator: Iterator[Batch], vp_stage: int | None = None
) -> T:
    watch = _watch.get()
    return original(self, watch.waiting_for(data_iterator) if watch else data_iterator, vp_stage)


@PATCH.wraps('megatron.core.pipeline_parallel.schedules:backward_step')
def time_the_backward_pass(original: Original[T], *args: object, **kwargs: object) -> T:
    watch = _watch.get()
    return (watch.timed(stopwatch.BACKWARD, original) if watch else original)(*args, **kwargs)
