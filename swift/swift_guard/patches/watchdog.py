from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch
from swift_guard.supervise import board, samples, session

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
    with session.watched():
        return original(args)


@PATCH.wraps('swift.pipelines.base:SwiftPipeline.main')
def watch_the_run(original: Callable[..., Any], self: Any) -> Any:
    if not hasattr(self, 'prepare_trainer'):  # not a Megatron training
        return original(self)
    with session.watched():
        if session.board:
            session.board.write('output_dir', self.args.output_dir)
        session.enter(board.PREPARING)
        return original(self)


@PATCH.wraps(f'{_TRAINER}.__init__')
def loading(original: Callable[..., None], self: Any, args: Any, template: Any) -> None:
    session.enter(board.LOADING)
    original(self, args, template)


@PATCH.wraps(f'{_TRAINER}.train')
def training(original: Callable[..., None], self: Any, train_dataset: Any, val_dataset: Any) -> None:
    session.enter(board.FIRST_STEP)
    with session.noting_errors():
        original(self, train_dataset, val_dataset)


@PATCH.wraps(f'{_TRAINER}.run_train_step')
def stepping(original: Callable[..., bool], self: Any, train_data_iterator: Any, val_data_iterator: Any) -> bool:
    if session.board:
        session.board.step = self.state.iteration + 1
    samples.show()
    more = original(self, train_data_iterator, val_data_iterator)
    session.enter(board.TRAINING)
    return more


@PATCH.wraps(f'{_TRAINER}.evaluate')
def evaluating(original: Callable[..., Any], self: Any, val_data_iterator: Any) -> Any:
    with session.phase(board.EVALUATING):
        return original(self, val_data_iterator)


@PATCH.wraps(f'{_TRAINER}.save_checkpoint')
def saving(original: Callable[..., None], self: Any) -> None:
    samples.show()
    with session.phase(board.SAVING):
        original(self)


@PATCH.wraps(f'{_TRAINER}.call_event')
def calling_back(original: Callable[..., None], self: Any, event: str, **kwargs: Any) -> None:
    """An upload, say, moves bytes and no micro-batches."""
    if not session.board or session.board.read('phase') not in board.STEADY:
        return original(self, event, **kwargs)
    with session.phase(board.IN_A_CALLBACK):
        original(self, event, **kwargs)


@PATCH.wraps(f'{_TRAINER}.finalize_training')
def finishing(original: Callable[..., None], self: Any) -> None:
    session.enter(board.FINISHING)
    original(self)


@PATCH.wraps(f'{_TRAINER}._create_dataloader')
def remember_rows(original: Callable[..., Any], self: Any, dataset: Any, batch_sampler: Any) -> Any:
    return original(self, dataset, samples.RememberingSampler(batch_sampler) if session.board else batch_sampler)


@PATCH.wraps(f'{_TRAINER}.cyclic_iter')
def show_each_batch(original: Callable[..., Any], self: Any, iterable: Any, use_origin_cyclic: bool = False) -> Any:
    batches = original(self, iterable, use_origin_cyclic)
    return samples.shown(batches, iterable, self.template.tokenizer) if session.board else batches
