"""preemption: on SIGTERM, finish the current step, save a checkpoint and exit.

Upstream: `BaseMegatronTrainer.train` installs no signal handler.

Problem: a scheduler sends SIGTERM before it takes the nodes away. The ranks die at once, and every step since the last
checkpoint is lost.

Fix: catch SIGTERM during training. The watchdogs agree on a step (stopping.py), and after that step every rank saves
and exits. The data loading workers survive the signal too (workers.py), because the last step still needs them.
So do the processes of Megatron's async save, because the next save waits for them.
"""

import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from swift_guard import settings
from swift_guard.cluster import sigterm
from swift_guard.patching import Patch, events, swapped
from swift_guard.run import completion
from swift_guard.supervision import rank_monitor, stopping
from swift_guard.upstream import TRAINER, Arguments, Dataset, Original, T, Trainer, swift

# megatron-core 0.20 and 0.21 have no such module.
_CHECKPOINT_WRITER_MODULE = 'megatron.core.dist_checkpointing.strategies.filesystem_async'
_ASYNC_SAVE_MODULE = 'megatron.core.dist_checkpointing.strategies.async_utils'

PATCH = Patch(
    group='supervision',
    fault='SIGTERM kills the ranks immediately, and every step since the last checkpoint is lost.',
    retire_when='ms-swift saves a checkpoint when it receives SIGTERM.',
    contract={
        'DataLoader.worker_init_fn': "The function is wrapped, so that a worker survives a scheduler's SIGTERM.",
        'signal': 'SIGTERM is caught during `train`, unless the program has its own handler.',
    },
    stops_job='SIGTERM arrives. The job saves a checkpoint first.',
    tuned_by=(settings.GRACE,),
    requires={'watchdog': 'the watchdogs agree on the step after which to stop'},
    helped_by={'launcher-signals': 'that patch passes a signal on from the `megatron` command to the ranks'},
    swaps={
        TRAINER: '_pre_hook_enabled',
        'swift.megatron.arguments.megatron_args:MegatronArguments': 'merge_lora',
        'swift.dataset.packing:IterablePackingDataset': '_processor',
        _CHECKPOINT_WRITER_MODULE: '_results_queue?',
    },
    needs={'swift.megatron.trainers.base': 'disable_forward_pre_hook'},
)


@PATCH.acts(events.TRAIN.during)
def catch_sigterm(call: events.TrainerCall) -> Iterator[None]:
    with rank_monitor.catching_sigterm():
        yield


@PATCH.acts(events.ITERATION.after)
def stop_after_agreed_step(call: events.TrainerCall) -> None:
    """After SIGTERM, save and exit once this rank has finished the step that all ranks have agreed to stop after.

    After the job's last step, training ends normally instead.
    """
    has_more_steps = call.result
    if not has_more_steps or not rank_monitor.shared:
        return
    if stopping.should_stop_after(rank_monitor.shared, call.trainer.state.iteration):
        _save_and_exit(call.trainer)


def _save_and_exit(trainer: Trainer) -> NoReturn:
    """Save a checkpoint as upstream does at a save step, unless this step has one already. Then end the rank."""
    step = trainer.state.iteration

    # With --overlap_param_gather, the updated weights are gathered only in the next forward pass. Disabling the hook
    # gathers them now.
    if trainer._pre_hook_enabled:
        swift.megatron.trainers.base.disable_forward_pre_hook(trainer.wrapped_models)
        trainer._pre_hook_enabled = False

    last_checkpoint = trainer.state.last_model_checkpoint or ''
    if not last_checkpoint.endswith(completion.folder_of(trainer.args.output_dir, step).name):
        # Time is short. A merged copy of a LoRA model is as large as the model, and a resume does not need it.
        # `lora_llm` is the exception, because it saves only the merged copy.
        needs_merged_copy = trainer.args.tuner_type == 'lora_llm'
        with swapped(trainer.args, merge_lora=needs_merged_copy):
            trainer.save_checkpoint()
        trainer.call_event('on_save', output_dir=trainer.state.last_model_checkpoint)

    trainer.finalize_training()  # waits for an asynchronous save
    sigterm.exit_stopped(f'after step {step}, and saved {trainer.state.last_model_checkpoint}')


@PATCH.acts(events.SAVE.before)
def reset_checkpoint_writer_queue(call: events.TrainerCall) -> None:
    """Make Megatron create a new results queue for a save that follows SIGTERM.

    Megatron reuses that queue for every save. The queue lives in a manager process, which the signal may have ended.
    """
    if not sigterm.received:
        return
    writer_module = sys.modules.get(_CHECKPOINT_WRITER_MODULE)
    if writer_module:
        vars(writer_module)['_results_queue'] = None


# Slurm sends SIGTERM to every process of a job. An async save needs two kinds of Megatron's processes to survive that.


@PATCH.acts(events.SAVE.before)
def protect_checkpoint_writer_queue(call: events.TrainerCall) -> None:
    """Start the process that holds the results of Megatron's async saves, before Megatron starts an unprotected one."""
    args = call.trainer.args
    saves_mcore_weights = not (args.save_safetensors and args.no_save_optim)
    if not args.async_save or not saves_mcore_weights or not rank_monitor.shared:
        return
    writer_module = sys.modules.get(_CHECKPOINT_WRITER_MODULE)
    if writer_module and getattr(writer_module, '_results_queue', False) is None:
        from swift_guard.supervision import workers

        vars(writer_module)['_results_queue'] = workers.queue_that_survives_sigterm()


@PATCH.wraps(f'{_ASYNC_SAVE_MODULE}:TemporalAsyncCaller.schedule_async_call?')
def protect_checkpoint_writers(original: Original[None], self: object, *args: object, **kwargs: object) -> None:
    """Fork the writing process with SIGTERM blocked. Its own children inherit that, and all end with the save."""
    if not rank_monitor.shared or not rank_monitor.shared.catches_sigterm:
        return original(self, *args, **kwargs)
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        original(self, *args, **kwargs)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


# ms-swift starts data loading workers in three places.


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def protect_loader_workers(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: object) -> T:
    loader = original(self, dataset, batch_sampler)
    _make_workers_survive_sigterm(loader)
    return loader


@PATCH.wraps('swift.megatron.trainers.utils:build_streaming_dataloader')
def protect_streaming_workers(original: Original[Any], args: Arguments, dataset: Dataset, collate_fn: object) -> Any:
    dispatcher = original(args, dataset, collate_fn)
    _make_workers_survive_sigterm(dispatcher.base_dataloader)
    return dispatcher


@PATCH.wraps('swift.dataset.packing:IterablePackingDataset.__init__')
def protect_packing_workers(original: Original[None], self: Dataset, *args: object, **kwargs: object) -> None:
    """Make the packing workers survive SIGTERM. The constructor starts them, and each one runs `_processor`."""
    if not rank_monitor.shared:
        return original(self, *args, **kwargs)
    from swift_guard.supervision.workers import SurviveSigterm

    with swapped(self, _processor=SurviveSigterm(self._processor)):
        original(self, *args, **kwargs)


def _make_workers_survive_sigterm(loader: Any) -> None:
    if rank_monitor.shared and loader.num_workers:
        from swift_guard.supervision.workers import SurviveSigterm

        loader.worker_init_fn = SurviveSigterm(loader.worker_init_fn)
