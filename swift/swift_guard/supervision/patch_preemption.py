import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from swift_guard import settings
from swift_guard.cluster import sigterm
from swift_guard.patching import Patch, events, swapped
from swift_guard.supervision import rank_monitor, stopping
from swift_guard.upstream import TRAINER, Arguments, Dataset, Original, T, Trainer, swift

_WRITER = 'megatron.core.dist_checkpointing.strategies.filesystem_async'  # megatron-core 0.21 has none
PATCH = Patch(
    group='supervision',
    fault='SIGTERM kills the ranks on the spot, and every step since the last checkpoint is lost.',
    retire_when='ms-swift saves when it is told to stop.',
    contract={
        'DataLoader.worker_init_fn': "The function is wrapped, so that a worker outlives a scheduler's SIGTERM.",
        'signal': 'SIGTERM is caught during `train`, unless the program has a handler of its own.',
    },
    stops_job='SIGTERM arrives. The job saves first.',
    tuned_by=(settings.GRACE,),
    requires={'watchdog': 'the watchdogs agree on the step after which to stop'},
    helped_by={'launcher-signals': 'it passes a signal on from the `megatron` command to the ranks'},
    swaps={
        TRAINER: '_pre_hook_enabled',
        'swift.megatron.arguments.megatron_args:MegatronArguments': 'merge_lora',
        'swift.dataset.packing:IterablePackingDataset': '_processor',
        _WRITER: '_results_queue?',
    },
    needs={'swift.megatron.trainers.base': 'disable_forward_pre_hook'},
)


@PATCH.acts(events.TRAIN.during)
def catch_sigterm(call: events.TrainerCall) -> Iterator[None]:
    with rank_monitor.stopping_on_sigterm():
        yield


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def keep_the_workers(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: object) -> T:
    return _with_lasting_workers(original(self, dataset, batch_sampler))


@PATCH.wraps('swift.megatron.trainers.utils:build_streaming_dataloader')
def keep_the_streams_workers(original: Original[Any], args: Arguments, dataset: Dataset, collate_fn: object) -> Any:
    dispatcher = original(args, dataset, collate_fn)
    _with_lasting_workers(dispatcher.base_dataloader)
    return dispatcher


def _with_lasting_workers(loader: Any) -> Any:
    if rank_monitor.shared and loader.num_workers:
        from swift_guard.supervision.workers import IgnoreOutsideSigterm

        loader.worker_init_fn = IgnoreOutsideSigterm(loader.worker_init_fn)
    return loader


@PATCH.wraps('swift.dataset.packing:IterablePackingDataset.__init__')
def keep_the_packing_workers(original: Original[None], self: Dataset, *args: object, **kwargs: object) -> None:
    if not rank_monitor.shared:
        return original(self, *args, **kwargs)
    from swift_guard.supervision.workers import IgnoreOutsideSigterm

    with swapped(self, _processor=IgnoreOutsideSigterm(self._processor)):
        original(self, *args, **kwargs)


@PATCH.acts(events.SAVE.before)
def replace_the_helper(call: events.TrainerCall) -> None:
    """Megatron keeps a process from one save to the next, which the same signal may have ended."""
    if sigterm.received and (writer := sys.modules.get(_WRITER)):
        vars(writer)['_results_queue'] = None


@PATCH.acts(events.ITERATION.after)
def stop_if_due(call: events.TrainerCall) -> None:
    has_more_steps = call.result
    if has_more_steps and rank_monitor.shared and stopping.due(rank_monitor.shared, call.trainer.state.iteration):
        _save_and_exit(call.trainer)


def _save_and_exit(trainer: Trainer) -> NoReturn:
    step = trainer.state.iteration
    if trainer._pre_hook_enabled:  # with overlapped gathering, this completes the weights
        swift.megatron.trainers.base.disable_forward_pre_hook(trainer.wrapped_models)
        trainer._pre_hook_enabled = False
    if not (trainer.state.last_model_checkpoint or '').endswith(f'checkpoint-{step}'):
        # A merged copy is as large as the model, and a resume does not need it. `lora_llm` saves nothing else.
        with swapped(trainer.args, merge_lora=trainer.args.tuner_type == 'lora_llm'):
            trainer.save_checkpoint()
        trainer.call_event('on_save', output_dir=trainer.state.last_model_checkpoint)
    trainer.finalize_training()
    sigterm.exit_stopped(f'after step {step}, and saved {trainer.state.last_model_checkpoint}')
