"""job-checks: stop a job that cannot run, with an error that names the flag to change.

Upstream: `MegatronArguments.init_iters` computes the number of steps from the size of the dataset, and does not check
the result. `SwiftSft._show_dataset` takes the first row of a stream. Megatron's `get_gpt_mtp_block_spec` models the MTP
(multi-token prediction) layers on the last decoder layer of their pipeline stage.

Problem: these jobs crash with an error that names no flag:
- A job with no steps, too few rows or too long a warm-up: TypeError, ZeroDivisionError or a failed assertion.
- A stream with no usable row: StopIteration.
- A pipeline stage that has MTP layers and no decoder layer: IndexError.
- CPU offload without the distributed optimizer, in bf16 or fp16: KeyError, after the model has been loaded.
- SGD with the distributed optimizer, which is on by default: a failed assertion, after the model has been loaded.

Fix: check the steps and the optimizer's flags right after `init_iters`. Replace the StopIteration and the IndexError
with errors that say what to change.
"""

from typing import Any

from swift_guard import SwiftGuardError
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import PIPELINE, Arguments, Config, Dataset, Original, Pipeline, T, later_flag, mpu

PATCH = Patch(
    group='convenience',
    fault='A job crashes with an error that names no flag if it has no steps, too few rows, too long a warm-up, or a '
    'pipeline stage with only MTP layers. CPU offload without the distributed optimizer crashes in bf16 and fp16, '
    'after the model has been loaded. So does `--optimizer sgd` with the distributed optimizer.',
    report='https://github.com/modelscope/ms-swift/issues/8052',
    retire_when='ms-swift checks for these mistakes when the job starts.',
    stops_job='The job has no steps, has too few rows, or has flags that would crash it later.',
)

# `swift-guard plan` looks for flag names in this file's errors, and tries other values for those flags.
# So each error must name the flags that can fix it.


@PATCH.wraps('swift.megatron.arguments.megatron_args:MegatronArguments.init_iters')
def check_job(original: Original[None], self: Arguments, train_dataset: Dataset, val_dataset: Dataset) -> None:
    original(self, train_dataset, val_dataset)
    _check_steps(self, train_dataset)
    _check_offload(self)
    _check_sgd(self)


def _check_steps(args: Arguments, dataset: Dataset) -> None:
    """Raise unless the job has at least one step, and a warm-up that is shorter than the learning-rate schedule."""
    if args.train_iters is None:
        raise SwiftGuardError('The number of training steps is not set. Give --num_train_epochs or --train_iters.')
    if hasattr(dataset, '__len__'):  # a stream has no length
        _check_dataset_size(args, len(dataset))
    if args.train_iters <= 0:
        raise SwiftGuardError(
            f'The job would train for {args.train_iters} steps. Give --num_train_epochs or --train_iters above 0.'
        )
    schedule_steps = args.lr_decay_iters or args.train_iters
    if args.lr_warmup_fraction is None and args.lr_warmup_iters >= schedule_steps:
        raise SwiftGuardError(
            f'--lr_warmup_iters {args.lr_warmup_iters} must be below the {schedule_steps} steps of the learning-rate '
            'schedule. Lower --lr_warmup_iters.'
        )


def _check_dataset_size(args: Arguments, size: int) -> None:
    """Raise if the dataset cannot fill one micro-batch on each rank, or if all epochs cannot fill one step."""
    unit = 'pack' if args.packing else 'row'
    if size != 1:
        unit += 's'
    data_parallel_size = mpu.get_data_parallel_world_size()
    if size < args.micro_batch_size * data_parallel_size:
        raise SwiftGuardError(
            f'The training data has {size} {unit}, fewer than --micro_batch_size {args.micro_batch_size} times the '
            f'number of data-parallel ranks ({data_parallel_size}). Add rows, lower --micro_batch_size, or use fewer '
            'data-parallel ranks.'
        )
    if args.num_train_epochs and not args.train_iters:
        raise SwiftGuardError(
            f'The training data has {size} {unit}, so --num_train_epochs {args.num_train_epochs} does not fill one '
            f'step of --global_batch_size {args.global_batch_size}. Lower --global_batch_size, or add rows or epochs.'
        )


def _check_offload(args: Arguments) -> None:
    """Raise if CPU offload would crash without the distributed optimizer. In fp32, only warn about resuming."""
    if not args.optimizer_cpu_offload or args.use_distributed_optimizer or 'muon' in args.optimizer:
        return
    if args.bf16 or args.fp16:
        raise SwiftGuardError(
            '--optimizer_cpu_offload true does not work with --use_distributed_optimizer false in bf16 or fp16. '
            'Remove one of these two flags.'
        )
    if not args.no_save_optim and is_rank_zero():
        logger.warning(
            'With --optimizer_cpu_offload true and --use_distributed_optimizer false, the saved optimizer state '
            'cannot be loaded. To resume this job, add --no_load_optim true, which resets the optimizer state.'
        )


def _check_sgd(args: Arguments) -> None:
    """Raise if Megatron's distributed optimizer would refuse SGD. It accepts SGD only with CPU offload."""
    if args.optimizer != 'sgd' or not args.use_distributed_optimizer or args.optimizer_cpu_offload:
        return
    remedy = 'Add --use_distributed_optimizer false'
    if later_flag(args, 'use_megatron_fsdp'):
        remedy += ' and remove --use_megatron_fsdp, which needs the distributed optimizer'
    raise SwiftGuardError(
        f"--optimizer sgd does not work with Megatron's distributed optimizer, which is on by default. {remedy}. "
        'Or use --optimizer adam.'
    )


@PATCH.wraps(f'{PIPELINE}._show_dataset')
def explain_empty_stream(original: Original[T], self: Pipeline, train_dataset: Dataset, val_dataset: Dataset) -> T:
    """Turn the StopIteration of a streamed dataset that has no usable row into an error with a remedy."""
    try:
        return original(self, train_dataset, val_dataset)
    except StopIteration:
        raise SwiftGuardError(
            'The stream has 0 usable rows. The streamed dataset is empty, or all its rows were dropped because they '
            f'are longer than --max_length {self.args.max_length} or cannot be encoded. Raise --max_length, or add '
            '--strict true to see why a row is dropped.'
        ) from None


@PATCH.wraps('megatron.core.models.gpt.gpt_layer_specs:get_gpt_mtp_block_spec')
def explain_mtp_only_stage(original: Original[T], config: Config, spec: Any, *args: object, **kwargs: object) -> T:
    """Replace the IndexError of a pipeline stage that has MTP layers and no decoder layer."""
    try:
        return original(config, spec, *args, **kwargs)
    except IndexError:
        has_decoder_layers = getattr(spec, 'layer_specs', True)  # the spec of a single layer has no such list
        if has_decoder_layers:
            raise
        raise SwiftGuardError(
            'The pipeline stage that holds the MTP layers has no decoder layer, and Megatron needs one there to build '
            "them. Give that stage a decoder layer in --pipeline_model_parallel_layout, as in 'Ettt|tmL', or with "
            '--decoder_last_pipeline_num_layers.'
        ) from None
