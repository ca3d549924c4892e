from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.files import read_json
from swift_guard.log import logger
from swift_guard.patching import Patch, events
from swift_guard.upstream import ROLLOUT_METHODS, TRAINER, Arguments, Original, Trainer

_SAMPLER = 'swift.megatron.trainers.batch_sampler:MegatronPretrainingRandomSampler'
PATCH = Patch(
    group='results',
    fault='A resume starts a stream from its beginning. Without optimizer state it starts the schedule again too, and '
    'from an adapter on an mcore model, the whole run. At the end of an epoch it skips the rows that were left over.',
    report='https://github.com/modelscope/ms-swift/issues/4505',
    retire_when='ms-swift restores the step, the schedule and the place in a stream from every checkpoint.',
    contract={
        'cyclic_iter': 'After a resume, the samples of a stream that were trained on are read from it and discarded.'
    },
    changes_numbers='The step, the learning rate and the position in the data after a resume.',
    fault_in={TRAINER: '_load_checkpoint _prepare_dataloader', _SAMPLER: '__iter__'},
    needs={TRAINER: '_load_iteration'},
)


@PATCH.acts(events.LOAD.after)
def restore_step_and_schedule(call: events.TrainerCall) -> None:
    trainer = call.trainer
    args, state = trainer.args, trainer.state
    if args.finetune:
        return
    if args.adapters and not args.mcore_adapter:  # loading the base has reset the step
        state.iteration = trainer._load_iteration()
    rows = state.iteration * args.global_batch_size
    state.consumed_train_samples = state.consumed_train_samples or rows
    if not trainer.opt_param_scheduler.num_steps:
        trainer.opt_param_scheduler.step(increment=rows)


def _has_the_checkpoints_data(args: Arguments) -> bool:
    """False where the job continues on another dataset, such as the next shard, which starts at its beginning."""
    folders = filter(None, (args.mcore_adapter, *args.adapters, args.mcore_model, args.model_dir))
    saved = next(filter(None, (read_json(Path(folder, 'args.json')) for folder in folders)), {})
    # By file name, because the same files may be mounted in another place.
    names_then = [Path(name).name for name in saved.get('dataset', args.dataset)]
    return names_then == [Path(name).name for name in args.dataset]


@PATCH.wraps(f'{TRAINER}._prepare_data_iterator')
def skip_what_was_streamed(original: Original[Any], self: Trainer, *others: object, **kwargs: object) -> Any:
    batches, validation = original(self, *others, **kwargs)
    args, rows = self.args, self.state.consumed_train_samples
    if args.streaming and rows and args.rlhf_type in ROLLOUT_METHODS:
        logger.warning('The stream starts again from its beginning.')
    elif args.streaming and rows and _has_the_checkpoints_data(args):
        if is_rank_zero():
            logger.info(f'Skipping the {rows:,} samples of the stream that the checkpoint has trained on.')
        for _ in range(rows * args.num_microbatches // args.global_batch_size):
            next(batches)
    return batches, validation


@PATCH.wraps(f'{_SAMPLER}.__iter__')
def finish_the_epoch(original: Original[Iterator[list[int]]], self: Any) -> Iterator[list[int]]:
    """A rank whose leftover rows fill a micro-batch runs it after an epoch, in place of its first of the next."""
    at_once, epoch = self.micro_batch_times_data_parallel_size, self.total_samples - self.last_batch_size
    resumed = not hasattr(self, 'epoch') and self.consumed_samples
    if resumed and self.last_batch_size and epoch > at_once and self.consumed_samples % epoch == 0:
        self.consumed_samples -= at_once
        yield from list(original(self))[1:]
    yield from original(self)
