from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch
from swift_guard.supervise import rank_monitor, samples, shared_state

PATCH = Patch(
    'watchdog',
    fault='A hung job waits in silence for 208 days, and a crash leaves every rank with an error of its own or none, '
    'so nobody can tell which one failed.',
    report='https://github.com/modelscope/ms-swift/issues/8081',
    retire_when='ms-swift detects hangs and reports the first failure.',
)
_TRAINER = 'swift.megatron.trainers.base:BaseMegatronTrainer'


@PATCH.wraps(
    'swift.megatron.pipelines.train.sft:megatron_sft_main',
    'swift.megatron.pipelines.train.rlhf:megatron_rlhf_main',
    'swift.megatron.pipelines.train.pretrain:megatron_pretrain_main',
)
def watch_from_the_start(original: Callable[..., Any], args: Any = None) -> Any:
    """Parsing the flags already joins the process group, where jobs can hang too."""
    with rank_monitor.watched():
        return original(args)


@PATCH.wraps('swift.pipelines.base:SwiftPipeline.main')
def watch_the_run(original: Callable[..., Any], self: Any) -> Any:
    if not hasattr(self, 'prepare_trainer'):  # not a Megatron training
        return original(self)
    with rank_monitor.watched():
        if rank_monitor.shared:
            rank_monitor.shared.write('output_dir', self.args.output_dir)
        rank_monitor.enter(shared_state.PREPARING)
        return original(self)


@PATCH.wraps(f'{_TRAINER}.__init__')
def loading(original: Callable[..., None], self: Any, args: Any, template: Any) -> None:
    rank_monitor.enter(shared_state.LOADING)
    original(self, args, template)


@PATCH.wraps(f'{_TRAINER}.train')
def training(original: Callable[..., None], self: Any, train_dataset: Any, val_dataset: Any) -> None:
    rank_monitor.enter(shared_state.FIRST_STEP)
    with rank_monitor.noting_errors():
        original(self, train_dataset, val_dataset)


@PATCH.wraps(f'{_TRAINER}.run_train_step')
def stepping(original: Callable[..., bool], self: Any, train_data_iterator: Any, val_data_iterator: Any) -> bool:
    if rank_monitor.shared:
        rank_monitor.shared.step = self.state.iteration + 1
    samples.show()
    more = original(self, train_data_iterator, val_data_iterator)
    rank_monitor.enter(shared_state.TRAINING)
    return more


@PATCH.wraps(f'{_TRAINER}.evaluate')
def evaluating(original: Callable[..., Any], self: Any, val_data_iterator: Any) -> Any:
    with rank_monitor.phase(shared_state.EVALUATING):
        return original(self, val_data_iterator)


@PATCH.wraps(f'{_TRAINER}.save_checkpoint')
def saving(original: Callable[..., None], self: Any) -> None:
    samples.show()
    with rank_monitor.phase(shared_state.SAVING):
        original(self)


@PATCH.wraps(f'{_TRAINER}.call_event')
def calling_back(original: Callable[..., None], self: Any, event: str, **kwargs: Any) -> None:
    """An upload, say, moves bytes and no micro-batches."""
    if not rank_monitor.shared or rank_monitor.shared.read('phase') not in shared_state.STEADY:
        return original(self, event, **kwargs)
    with rank_monitor.phase(shared_state.IN_A_CALLBACK):
        original(self, event, **kwargs)


@PATCH.wraps(f'{_TRAINER}.finalize_training')
def finishing(original: Callable[..., None], self: Any) -> None:
    rank_monitor.enter(shared_state.FINISHING)
    original(self)


@PATCH.wraps(f'{_TRAINER}._create_dataloader')
def remember_rows(original: Callable[..., Any], self: Any, dataset: Any, batch_sampler: Any) -> Any:
    return original(self, dataset, samples.RememberingSampler(batch_sampler) if rank_monitor.shared else batch_sampler)


@PATCH.wraps(f'{_TRAINER}.cyclic_iter')
def show_each_batch(original: Callable[..., Any], self: Any, iterable: Any, use_origin_cyclic: bool = False) -> Any:
    batches = original(self, iterable, use_origin_cyclic)
    return samples.shown(batches, iterable, self.template.tokenizer) if rank_monitor.shared else batches
