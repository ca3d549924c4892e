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
    """One call of upstream."""

    result: Any = field(default=None, init=False)  # set when upstream has returned


@dataclass
class PipelineCall(Call):
    pipeline: Pipeline

    @property
    def is_megatron_training(self) -> bool:
        return hasattr(self.pipeline, 'prepare_trainer')


@dataclass
class Build(Call):
    """`models` are the unwrapped models. The result is the wrapped models."""

    args: Arguments
    models: list[Model]


@dataclass
class TrainerCall(Call):
    trainer: Trainer


@dataclass
class Ready(TrainerCall):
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
    """The result is the stage's output and the loss function."""

    model: Model


@dataclass
class Fetch(TrainerCall):
    """The result is the batch, on the host."""

    virtual_stage: int | None


@dataclass
class Draw(TrainerCall):
    """The result is the batch, or None at the end of the data."""

    loader: object


@dataclass
class Log(TrainerCall):
    logs: Json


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
    # Each trainer class, and many a plugin, has its own forward_step. So the instance's is replaced for one step.
    forward_step = self.forward_step

    def announced(data_iterator: object, model: Model, *args: object, **kwargs: object) -> object:
        forward = Forward(self, model)
        with listeners.told_of(forward):
            forward.result = forward_step(data_iterator, model, *args, **kwargs)
        return forward.result

    with swapped(self, forward_step=announced):
        return original(self, train_data_iterator)


def _announce_loss(listeners: Listeners, original: Original[Any], self: Trainer, train_data_iterator: object) -> Any:
    forward_step = self.forward_step

    def with_announced_loss(*args: object, **kwargs: object) -> object:
        output, loss_func = forward_step(*args, **kwargs)

        def announced(*loss_args: object, **loss_kwargs: object) -> object:
            loss = TrainerCall(self)
            with listeners.told_of(loss):
                loss.result = loss_func(*loss_args, **loss_kwargs)
            return loss.result

        return output, None if loss_func is None else announced

    with swapped(self, forward_step=with_announced_loss):
        return original(self, train_data_iterator)


def _announce_fetch(
    listeners: Listeners,
    original: Original[Any],
    self: Trainer,
    data_iterator: Iterator[Batch],
    vp_stage: int | None = None,
) -> Any:
    def fetch_one(batches: Iterator[Batch]) -> Batch:
        fetch = Fetch(self, vp_stage)
        with listeners.told_of(fetch):
            fetch.result = next(batches)
        return fetch.result

    # Not a generator, which would turn the StopIteration of an exhausted iterator into a RuntimeError.
    return original(self, map(fetch_one, itertools.repeat(data_iterator)), vp_stage)


def _announce_draw(
    listeners: Listeners,
    original: Original[Iterator[Batch]],
    self: Trainer,
    iterable: object,
    *args: object,
    **kwargs: object,
) -> Iterator[Batch]:
    batches = original(self, iterable, *args, **kwargs)
    while True:
        draw = Draw(self, iterable)
        exhausted = False
        with listeners.told_of(draw):
            try:
                draw.result = next(batches)
            except StopIteration:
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


def _of_the_trainer(name: str, method: str, meaning: str) -> Event[TrainerCall]:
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
CONSTRUCT = _of_the_trainer('construct', '__init__', 'Creating the trainer, with its models and optimizer')
BUILD: Event[Build] = Event(
    'build',
    'Wrapping the models for data parallelism',
    ('swift.megatron.utils.megatron_lm_utils:wrap_model',),
    _announce_build,
)
LOAD = _of_the_trainer('load', '_load_checkpoint', 'Loading a checkpoint, if the job has one')
TRAIN = _of_the_trainer('train', 'train', 'All steps, evaluations and saves')
READY: Event[Ready] = Event(
    'ready', 'Creating the data loaders, before the first step', (f'{TRAINER}.setup_training',), _announce_ready
)
ITERATION = _of_the_trainer('iteration', 'run_train_step', 'A step, with the log, evaluation and save that follow it')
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
CALLBACK = _of_the_trainer('callback', 'call_event', "Calling one method of all of the job's callbacks")
EVALUATE = _of_the_trainer('evaluate', 'evaluate', 'An evaluation')
SAVE = _of_the_trainer('save', 'save_checkpoint', 'Saving a checkpoint')
FINISH = _of_the_trainer('finish', 'finalize_training', 'The end of training')

# Where several events wrap one function, the earlier one in this list is outside.
ALL: list[Event[Any]] = [value for value in globals().values() if isinstance(value, Event)]
