"""The named events of a job, and the record that each event's listeners get.

Upstream's function is wrapped once for an event, however many patches listen. `order.py` orders the listeners.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from swift_guard.patching.listening import Event, Listeners
from swift_guard.patching.temporary import swapped
from swift_guard.upstream import (
    PIPELINE,
    TRAINER,
    Arguments,
    Batch,
    Dataset,
    Json,
    Model,
    Original,
    Pipeline,
    Tensors,
    Trainer,
)


@dataclass
class Call:
    """One call of an upstream function. This is the base class of the records that an event's listeners get."""

    result: Any = field(default=None, init=False)  # set when upstream's function has returned


@dataclass
class PipelineCall(Call):
    """A call of a method of the pipeline, which is the object that runs one command."""

    pipeline: Pipeline

    @property
    def is_megatron_training(self) -> bool:
        """False for ms-swift's other commands, such as `swift sft` and `megatron export`."""
        return hasattr(self.pipeline, 'prepare_trainer')


@dataclass
class Build(Call):
    """Wrapping the models for data parallelism. `models` are the plain models, and the result is the wrapped ones."""

    args: Arguments
    models: list[Model]


@dataclass
class TrainerCall(Call):
    """A call of a method of the trainer."""

    trainer: Trainer


@dataclass
class Ready(TrainerCall):
    """Creating the data loaders for these datasets, just before the first step."""

    train_dataset: Dataset
    val_dataset: Dataset


@dataclass
class Step(TrainerCall):
    """One optimizer step."""

    @property
    def number(self) -> int:
        """The step's number as the log shows it, from 1."""
        return self.trainer.state.iteration + 1

    @property
    def metrics(self) -> list[Tensors]:
        """Each micro-batch's metrics, on the last pipeline stage. Only known after the step."""
        return self.result[0]

    @property
    def updated_weights(self) -> bool:
        """False if the optimizer has skipped the step. Only known after the step."""
        return self.result[2]


@dataclass
class Forward(TrainerCall):
    """One micro-batch's forward pass. The result is this pipeline stage's output, and the loss function."""

    model: Model


@dataclass
class Fetch(TrainerCall):
    """The trainer taking one micro-batch from its iterator. The result is that batch, still on the CPU."""

    virtual_stage: int | None


@dataclass
class Draw(TrainerCall):
    """A data loader producing one micro-batch. The result is that batch, or None at the end of the data."""

    loader: object


@dataclass
class Log(TrainerCall):
    """Logging metrics. A listener may add entries to `logs`."""

    logs: Json


# Each `_announce_...` function wraps upstream's function for one event. It builds the record, and calls upstream
# between the listeners. The parameters after `original` are upstream's own.


def _announce_call(listeners: Listeners, original: Original[Any], /, *args: object, **kwargs: object) -> Any:
    call = Call()
    with listeners.told_of(call):
        call.result = original(*args, **kwargs)
    return call.result


def _announce_pipeline_call(listeners: Listeners, original: Original[Any], self: Pipeline) -> Any:
    call = PipelineCall(self)
    with listeners.told_of(call):
        call.result = original(self)
    return call.result


def _announce_trainer_call(
    listeners: Listeners, original: Original[Any], /, self: Trainer, *args: object, **kwargs: object
) -> Any:
    call = TrainerCall(self)
    with listeners.told_of(call):
        call.result = original(self, *args, **kwargs)
    return call.result


def _announce_build(
    listeners: Listeners, original: Original[Any], args: Arguments, models: list[Model], *more: object, **named: object
) -> Any:
    build = Build(args, models)
    with listeners.told_of(build):
        build.result = original(args, models, *more, **named)
    return build.result


def _announce_ready(
    listeners: Listeners, original: Original[Any], self: Trainer, train_dataset: Dataset, val_dataset: Dataset
) -> Any:
    ready = Ready(self, train_dataset, val_dataset)
    with listeners.told_of(ready):
        ready.result = original(self, train_dataset, val_dataset)
    return ready.result


def _announce_step(listeners: Listeners, original: Original[Any], self: Trainer, train_data_iterator: object) -> Any:
    step = Step(self)
    with listeners.told_of(step):
        step.result = original(self, train_data_iterator)
    return step.result


def _announce_forward(listeners: Listeners, original: Original[Any], self: Trainer, train_data_iterator: object) -> Any:
    """Call the event's listeners around each forward pass of one training step."""
    # Every trainer class, and many plugins, define their own forward_step. So we replace it on the instance.
    forward_step = self.forward_step

    def announced(data_iterator: object, model: Model, *args: object, **kwargs: object) -> object:
        forward = Forward(self, model)
        with listeners.told_of(forward):
            forward.result = forward_step(data_iterator, model, *args, **kwargs)
        return forward.result

    with swapped(self, forward_step=announced):
        return original(self, train_data_iterator)


def _announce_loss(listeners: Listeners, original: Original[Any], self: Trainer, train_data_iterator: object) -> Any:
    """Call the event's listeners around each micro-batch's loss function in one training step."""
    forward_step = self.forward_step

    def with_announced_loss(*args: object, **kwargs: object) -> object:
        output, loss_func = forward_step(*args, **kwargs)
        if loss_func is None:
            return output, None

        def announced(*loss_args: object, **loss_kwargs: object) -> object:
            loss = TrainerCall(self)
            with listeners.told_of(loss):
                loss.result = loss_func(*loss_args, **loss_kwargs)
            return loss.result

        return output, announced

    with swapped(self, forward_step=with_announced_loss):
        return original(self, train_data_iterator)


def _announce_fetch(
    listeners: Listeners,
    original: Original[Any],
    self: Trainer,
    data_iterator: Iterator[Batch],
    vp_stage: int | None = None,
) -> Any:
    """Call the event's listeners each time that `get_batch` takes a batch from its iterator."""

    def fetch_one(batches: Iterator[Batch]) -> Batch:
        fetch = Fetch(self, vp_stage)
        with listeners.told_of(fetch):
            fetch.result = next(batches)
        return fetch.result

    # This is a `map`, because a generator would turn the StopIteration of an exhausted iterator into a RuntimeError.
    return original(self, map(fetch_one, itertools.repeat(data_iterator)), vp_stage)


def _announce_draw(
    listeners: Listeners,
    original: Original[Iterator[Batch]],
    self: Trainer,
    iterable: object,
    *args: object,
    **kwargs: object,
) -> Iterator[Batch]:
    """Call the event's listeners each time that upstream's `cyclic_iter` takes a batch from a data loader."""
    batches = original(self, iterable, *args, **kwargs)
    while True:
        draw = Draw(self, iterable)
        exhausted = False
        with listeners.told_of(draw):
            try:
                draw.result = next(batches)
            except StopIteration:  # the listeners must not take the end of the data for an error
                exhausted = True
        if exhausted:
            return
        yield draw.result


def _announce_log(
    listeners: Listeners, original: Original[Any], self: Trainer, logs: Json, *args: object, **kwargs: object
) -> Any:
    log = Log(self, logs)
    with listeners.told_of(log):
        log.result = original(self, logs, *args, **kwargs)
    return log.result


def _trainer_event(name: str, method: str, meaning: str) -> Event[TrainerCall]:
    """Declare an event for one method of the trainer."""
    return Event(name, meaning, (f'{TRAINER}.{method}',), _announce_trainer_call)


_COMMANDS = (
    'swift.megatron.pipelines.train.sft:megatron_sft_main',
    'swift.megatron.pipelines.train.rlhf:megatron_rlhf_main',
    'swift.megatron.pipelines.train.pretrain:megatron_pretrain_main',
)
_TRAIN_STEP = (f'{TRAINER}.train_step',)
_FORWARD_STEP = {TRAINER: 'forward_step'}

COMMAND: Event[Call] = Event('command', 'A training command, from parsing its flags on', _COMMANDS, _announce_call)
RUN: Event[PipelineCall] = Event(
    'run',
    'Any pipeline of ms-swift, once its flags are parsed',
    ('swift.pipelines.base:SwiftPipeline.main',),
    _announce_pipeline_call,
    needs={'swift.megatron.pipelines.train.sft:MegatronSft': 'prepare_trainer'},
)
DATA: Event[PipelineCall] = Event(
    'data', 'Dataset preparation', (f'{PIPELINE}._prepare_dataset',), _announce_pipeline_call
)
CONSTRUCT = _trainer_event('construct', '__init__', 'Creating the trainer, with its models and optimizer')
BUILD: Event[Build] = Event(
    'build',
    'Wrapping the models for data parallelism',
    ('swift.megatron.utils.megatron_lm_utils:wrap_model',),
    _announce_build,
)
LOAD = _trainer_event('load', '_load_checkpoint', 'Loading a checkpoint, if the job has one')
TRAIN = _trainer_event('train', 'train', 'All steps, evaluations and saves')
READY: Event[Ready] = Event(
    'ready', 'Creating the data loaders, before the first step', (f'{TRAINER}.setup_training',), _announce_ready
)
ITERATION = _trainer_event('iteration', 'run_train_step', 'A step, with the log, evaluation and save that follow it')
STEP: Event[Step] = Event(
    'step',
    'The forward and backward passes of a step, and its update',
    _TRAIN_STEP,
    _announce_step,
    needs={'swift.megatron.trainers.utils:TrainerState': 'iteration'},
)
FORWARD: Event[Forward] = Event(
    'forward', "A training micro-batch's forward pass", _TRAIN_STEP, _announce_forward, _FORWARD_STEP
)
LOSS: Event[TrainerCall] = Event('loss', "A training micro-batch's loss", _TRAIN_STEP, _announce_loss, _FORWARD_STEP)
BACKWARD: Event[Call] = Event(
    'backward',
    "A micro-batch's backward pass",
    ('megatron.core.pipeline_parallel.schedules:backward_step',),
    _announce_call,
)
FETCH: Event[Fetch] = Event(
    'fetch', 'The trainer takes a micro-batch from its iterator', (f'{TRAINER}.get_batch',), _announce_fetch
)
DRAW: Event[Draw] = Event('draw', 'A data loader yields a micro-batch', (f'{TRAINER}.cyclic_iter',), _announce_draw)
LOG: Event[Log] = Event('log', 'Logging metrics', (f'{TRAINER}.on_log',), _announce_log)
CALLBACK = _trainer_event('callback', 'call_event', "Calling one method of all of the job's callbacks")
EVALUATE = _trainer_event('evaluate', 'evaluate', 'An evaluation')
SAVE = _trainer_event('save', 'save_checkpoint', 'Saving a checkpoint')
FINISH = _trainer_event('finish', 'finalize_training', 'The end of training')

# Where several events wrap one function, the earlier one in this list is outside.
ALL: list[Event[Any]] = [value for value in globals().values() if isinstance(value, Event)]
