from collections.abc import Iterator

from swift_guard import settings
from swift_guard.patching import Patch
from swift_guard.supervise import rank_monitor, samples, shared_state
from swift_guard.upstream import TRAINER, Arguments, Batch, Dataset, Original, Pipeline, T, Template, Trainer

PATCH = Patch(
    group='supervision',
    fault='A hung job waits in silence for 208 days, and a crash leaves every rank with an error of its own or none, '
    'so nobody can tell which one failed.',
    report='https://github.com/modelscope/ms-swift/issues/8081',
    retire_when='ms-swift detects hangs and reports the first failure.',
    stops_job='No rank makes progress for `SWIFT_GUARD_HANG_TIMEOUT`, or another rank has failed.',
    tuned_by=(settings.HANG_TIMEOUT,),
    needs={'swift.megatron.pipelines.train.sft:MegatronSft': 'prepare_trainer'},
    outside=dict.fromkeys(
        ('same-stack', 'output-dir-check', 'whole-checkpoints', 'checkpoint-checksums', 'attention-errors'),
        'what these wait for or raise is watched too',
    ),
)


@PATCH.wraps(
    'swift.megatron.pipelines.train.sft:megatron_sft_main',
    'swift.megatron.pipelines.train.rlhf:megatron_rlhf_main',
    'swift.megatron.pipelines.train.pretrain:megatron_pretrain_main',
)
def watch_from_the_start(original: Original[T], args: object = None) -> T:
    """Parsing the flags already joins the process group, where jobs can hang too."""
    with rank_monitor.watched():
        return original(args)


@PATCH.wraps('swift.pipelines.base:SwiftPipeline.main')
def watch_the_run(original: Original[T], self: Pipeline) -> T:
    if not hasattr(self, 'prepare_trainer'):  # not a Megatron training
        return original(self)
    with rank_monitor.watched():
        if rank_monitor.shared:
            rank_monitor.shared.write('output_dir', self.args.output_dir)
        rank_monitor.enter(shared_state.PREPARING)
        return original(self)


@PATCH.wraps(f'{TRAINER}.__init__')
def loading(original: Original[None], self: Trainer, args: Arguments, template: Template) -> None:
    rank_monitor.enter(shared_state.LOADING)
    original(self, args, template)


@PATCH.wraps(f'{TRAINER}.train')
def training(original: Original[None], self: Trainer, train_dataset: Dataset, val_dataset: Dataset) -> None:
    rank_monitor.enter(shared_state.FIRST_STEP)
    with rank_monitor.noting_errors():
        original(self, train_dataset, val_dataset)


@PATCH.wraps(f'{TRAINER}.run_train_step')
def stepping(original: Original[bool], self: Trainer, train_data_iterator: object, val_data_iterator: object) -> bool:
    if rank_monitor.shared:
        rank_monitor.shared.step = self.state.iteration + 1
    samples.show()
    more = original(self, train_data_iterator, val_data_iterator)
    rank_monitor.enter(shared_state.TRAINING)
    return more


@PATCH.wraps(f'{TRAINER}.evaluate')
def evaluating(original: Original[T], self: Trainer, val_data_iterator: object) -> T:
    with rank_monitor.phase(shared_state.EVALUATING):
        return original(self, val_data_iterator)


@PATCH.wraps(f'{TRAINER}.save_checkpoint')
def saving(original: Original[None], self: Trainer) -> None:
    samples.show()
    with rank_monitor.phase(shared_state.SAVING):
        original(self)


@PATCH.wraps(f'{TRAINER}.call_event')
def calling_back(original: Original[None], self: Trainer, event: str, **kwargs: object) -> None:
    """An upload, say, moves bytes and no micro-batches."""
    if not rank_monitor.shared or rank_monitor.shared.read('phase') not in shared_state.STEADY:
        return original(self, event, **kwargs)
    with rank_monitor.phase(shared_state.IN_A_CALLBACK):
        original(self, event, **kwargs)


@PATCH.wraps(f'{TRAINER}.finalize_training')
def finishing(original: Original[None], self: Trainer) -> None:
    rank_monitor.enter(shared_state.FINISHING)
    original(self)


@PATCH.wraps(f'{TRAINER}._create_dataloader')
def remember_rows(original: Original[T], self: Trainer, dataset: Dataset, batch_sampler: object) -> T:
    return original(self, dataset, samples.RememberingSampler(batch_sampler) if rank_monitor.shared else batch_sampler)


@PATCH.wraps(f'{TRAINER}.cyclic_iter')
def show_each_batch(
    original: Original[Iterator[Batch]], self: Trainer, iterable: object, use_origin_cyclic: bool = False
) -> Iterator[Batch]:
    batches = original(self, iterable, use_origin_cyclic)
    return samples.shown(batches, iterable, self.template.tokenizer) if rank_monitor.shared else batches
