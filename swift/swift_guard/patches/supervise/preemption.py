from collections.abc import Callable
from typing import Any, NoReturn

from swift_guard.patching import Patch
from swift_guard.patching.temporary import swapped
from swift_guard.supervise import rank_monitor, stopping

PATCH = Patch(
    'preemption',
    fault='SIGTERM kills the ranks on the spot, and every step since the last checkpoint is lost. This fix needs '
    '`watchdog`.',
    retire_when='ms-swift saves when it is told to stop.',
)
_TRAINER = 'swift.megatron.trainers.base:BaseMegatronTrainer'


@PATCH.wraps(f'{_TRAINER}.train')
def catch_sigterm(original: Callable[..., None], self: Any, train_dataset: Any, val_dataset: Any) -> None:
    with rank_monitor.stopping_on_sigterm():
        original(self, train_dataset, val_dataset)


@PATCH.wraps(f'{_TRAINER}._create_dataloader')
def keep_the_workers(original: Callable[..., Any], self: Any, dataset: Any, batch_sampler: Any) -> Any:
    return _with_lasting_workers(original(self, dataset, batch_sampler))


@PATCH.wraps('swift.megatron.trainers.utils:build_streaming_dataloader')
def keep_the_streams_workers(original: Callable[..., Any], args: Any, dataset: Any, collate_fn: Any) -> Any:
    dispatcher = original(args, dataset, collate_fn)
    _with_lasting_workers(dispatcher.base_dataloader)
    return dispatcher


def _with_lasting_workers(loader: Any) -> Any:
    if rank_monitor.shared and loader.num_workers:
        from swift_guard.supervise.workers import IgnoreOutsideSigterm

        loader.worker_init_fn = IgnoreOutsideSigterm(loader.worker_init_fn)
    return loader


@PATCH.wraps('swift.dataset.packing:IterablePackingDataset.__init__')
def keep_the_packing_workers(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if not rank_monitor.shared:
        return original(self, *args, **kwargs)
    from swift_guard.supervise.workers import IgnoreOutsideSigterm

    with swapped(self, _processor=IgnoreOutsideSigterm(self._processor)):
        original(self, *args, **kwargs)


@PATCH.wraps(f'{_TRAINER}.save_checkpoint')
def replace_the_helper(original: Callable[..., None], self: Any) -> None:
    """Megatron keeps a process from one save to the next, which the same signal may have ended."""
    if rank_monitor.terminated:
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._results_queue = None
    original(self)


@PATCH.wraps(f'{_TRAINER}.run_train_step')
def stop_when_agreed(
    original: Callable[..., bool], self: Any, train_data_iterator: Any, val_data_iterator: Any
) -> bool:
    more = original(self, train_data_iterator, val_data_iterator)
    if more and rank_monitor.shared and stopping.due(rank_monitor.shared, self.state.iteration):
        _save_and_exit(self)
    return more


def _save_and_exit(trainer: Any) -> NoReturn:
    from swift.megatron.trainers.base import disable_forward_pre_hook

    step = trainer.state.iteration
    if trainer._pre_hook_enabled:  # with overlapped gathering, this completes the weights
        disable_forward_pre_hook(trainer.wrapped_models)
        trainer._pre_hook_enabled = False
    if not (trainer.state.last_model_checkpoint or '').endswith(f'checkpoint-{step}'):
        trainer.save_checkpoint()
        trainer.call_event('on_save', output_dir=trainer.state.last_model_checkpoint)
    trainer.finalize_training()
    stopping.exit_stopped(f'after step {step}, and saved {trainer.state.last_model_checkpoint}')
