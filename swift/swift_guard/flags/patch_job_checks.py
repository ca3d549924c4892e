from typing import Any

from swift_guard import SwiftGuardError
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import PIPELINE, Arguments, Config, Dataset, Original, Pipeline, T, mpu

PATCH = Patch(
    group='convenience',
    fault='A job with no steps, too few rows, too long a warm-up or a stage of MTP alone ends in an error that names '
    'no flag. Offload without the distributed optimizer crashes in half precision, once the model is loaded.',
    report='https://github.com/modelscope/ms-swift/issues/8052',
    retire_when='ms-swift checks these at the start.',
    stops_job='The job has no steps, too few rows, or flags that would crash it later.',
)


@PATCH.wraps('swift.megatron.arguments.megatron_args:MegatronArguments.init_iters')
def check_the_steps(original: Original[None], self: Arguments, train_dataset: Dataset, val_dataset: Dataset) -> None:
    original(self, train_dataset, val_dataset)
    if problem := _without_steps(self, train_dataset) or _cannot_offload(self):
        raise SwiftGuardError(problem)


def _without_steps(args: Arguments, dataset: Dataset) -> str | None:
    if args.train_iters is None:
        return 'The job has no length. Give --num_train_epochs or --train_iters.'
    ranks = mpu.get_data_parallel_world_size()
    if hasattr(dataset, '__len__'):
        rows = f'The training data has {len(dataset)} {"pack" if args.packing else "row"}{"s" * (len(dataset) != 1)}'
        if len(dataset) < args.micro_batch_size * ranks:
            return (
                f'{rows}, fewer than --micro_batch_size {args.micro_batch_size} for each of {ranks} data-parallel '
                'ranks. Add rows, or lower either number.'
            )
        if args.num_train_epochs and not args.train_iters:
            return (
                f'{rows}, so --num_train_epochs {args.num_train_epochs} does not fill one step of --global_batch_size '
                f'{args.global_batch_size}. Lower that, or add rows or epochs.'
            )
    if args.train_iters <= 0:
        return 'The job has no step. Give --num_train_epochs or --train_iters above 0.'
    decay = args.lr_decay_iters or args.train_iters
    if args.lr_warmup_fraction is None and args.lr_warmup_iters >= decay:
        return f'--lr_warmup_iters {args.lr_warmup_iters} must be below the {decay} steps of the schedule. Lower it.'
    return None


def _cannot_offload(args: Arguments) -> str | None:
    plain_offload = args.optimizer_cpu_offload and not args.use_distributed_optimizer and 'muon' not in args.optimizer
    if plain_offload and (args.bf16 or args.fp16):
        return (
            '--optimizer_cpu_offload true does not work with --use_distributed_optimizer false in bf16 or fp16. '
            'Leave one of them out.'
        )
    if plain_offload and not args.no_save_optim and is_rank_zero():
        logger.warning('With offload and --use_distributed_optimizer false, a resume needs --no_load_optim true.')
    return None


@PATCH.wraps(f'{PIPELINE}._show_dataset')
def name_an_empty_stream(original: Original[T], self: Pipeline, train_dataset: Dataset, val_dataset: Dataset) -> T:
    try:
        return original(self, train_dataset, val_dataset)
    except StopIteration:
        raise SwiftGuardError(
            f'The stream has 0 usable rows: each is longer than --max_length {self.args.max_length}, or is refused. '
            'Raise that, or add --strict true to see why a row is refused.'
        ) from None


@PATCH.wraps('megatron.core.models.gpt.gpt_layer_specs:get_gpt_mtp_block_spec')
def name_a_stage_of_mtp_alone(original: Original[T], config: Config, spec: Any, *args: object, **kwargs: object) -> T:
    try:
        return original(config, spec, *args, **kwargs)
    except IndexError:
        if getattr(spec, 'layer_specs', True):
            raise
        raise SwiftGuardError(
            'The pipeline stage that holds the MTP layers has no decoder layer to copy them from. Give it one in '
            "--pipeline_model_parallel_layout, as in 'Ettt|tmL', or with --decoder_last_pipeline_num_layers."
        ) from None
