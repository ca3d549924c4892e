"""Check that the output folder is writable, and has room for the checkpoints."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from swift_guard.cluster import identity
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.upstream import Arguments, Model, Parameter, as_built, mpu

_MIB = 2**20
_GIB = 2**30


class Need(NamedTuple):
    """The disk space that a run's checkpoints take, in bytes."""

    one_checkpoint: float  # with its merged copy, if the job saves any
    all_checkpoints: float  # the most at one time


def require_writable(folder: str) -> None:
    """Raise if this node cannot write to the folder. If it does not exist yet, test its nearest existing parent."""
    path = Path(folder).expanduser().absolute()
    try:
        while not path.exists():
            path = path.parent
        with tempfile.TemporaryFile(dir=path) as probe:
            os.write(probe.fileno(), b'.')
    except OSError as error:
        raise SwiftGuardError(
            f'Cannot write to --output_dir {folder} on {identity.node_name()}: {error.strerror}. '
            'Make the folder writable, or choose another one.'
        ) from None


def checkpoint_bytes_of_this_rank(args: Arguments, models: list[Model]) -> float:
    """Estimate this rank's part of a checkpoint, in bytes. The sum over all ranks is a little below the true size.

    A parameter that several ranks hold is saved once, so its bytes are divided among those ranks.
    """
    optimizer_dtypes = [args.main_params_dtype, args.exp_avg_dtype, args.exp_avg_sq_dtype]
    optimizer_bytes_per_value = sum(dtype.itemsize for dtype in optimizer_dtypes)

    total = 0.0
    for model in models:
        for parameter in map(as_built, model.parameters()):
            bytes_per_value = _times_saved(args, parameter) * parameter.element_size()
            if parameter.requires_grad and not args.no_save_optim:
                bytes_per_value += optimizer_bytes_per_value
            total += parameter.numel() / _num_replicas(args, parameter) * bytes_per_value
    return total


def merged_bytes_of_this_rank(args: Arguments, models: list[Model]) -> float:
    """Estimate this rank's part of a LoRA job's merged copy, which `checkpoint_bytes_of_this_rank` includes."""
    total = 0.0
    for model in models:
        for parameter in map(as_built, model.parameters()):
            total += parameter.numel() / _num_replicas(args, parameter) * parameter.element_size()
    return total


def bytes_of_checkpoints(
    args: Arguments | SimpleNamespace, count: int, checkpoint_bytes: float, optional_bytes: float
) -> float:
    """Return the space that `count` checkpoints take together.

    `optional_bytes` is the part of `checkpoint_bytes` that only the last and the best checkpoint have. That is the
    merged copy with SWIFT_GUARD_MERGE=last-and-best, and otherwise 0.
    """
    merged_count = 1
    if args.eval_iters:
        merged_count += 1  # The best copy is deleted only when a better one is complete.
        if args.async_save:
            merged_count += 1  # That better one may still be unfinished when the next save begins.
    return count * checkpoint_bytes - max(0, count - merged_count) * optional_bytes


def _num_replicas(args: Arguments, parameter: Parameter) -> int:
    """Return the number of ranks that hold the same values of this parameter."""
    is_expert_parallel = not getattr(parameter, 'allreduce', True)
    if is_expert_parallel:
        return mpu.get_expert_data_parallel_world_size()

    replicas = mpu.get_data_parallel_world_size(with_context_parallel=True)
    if not getattr(parameter, 'tensor_model_parallel', False):
        replicas *= args.tensor_model_parallel_size
    return replicas


def safetensors_bytes_of_this_rank(args: Arguments, models: list[Model]) -> float:
    """Estimate how much of `checkpoint_bytes_of_this_rank` is in safetensors, the merged LoRA copy included."""
    if not args.save_safetensors:
        return 0
    is_lora = args.tuner_type != 'full'
    total = 0.0
    for model in models:
        for parameter in map(as_built, model.parameters()):
            parameter_bytes = parameter.numel() / _num_replicas(args, parameter) * parameter.element_size()
            if parameter.requires_grad or not is_lora:
                total += parameter_bytes
            if is_lora and args.merge_lora:
                total += parameter_bytes
    return total


def _times_saved(args: Arguments, parameter: Parameter) -> int:
    """Count the files that hold this parameter: safetensors, mcore weights and the merged LoRA copy."""
    is_lora = args.tuner_type != 'full'
    count = 0
    if parameter.requires_grad or not is_lora:  # An adapter's checkpoint leaves out the frozen weights.
        if args.save_safetensors:
            count += 1
        saves_only_safetensors = args.save_safetensors and args.no_save_optim
        if not saves_only_safetensors:
            count += 1
    if is_lora and args.save_safetensors and args.merge_lora:
        count += 1
    return count


def check_free_space(folder: str, need: Need, num_checkpoints: int, *, shared: bool = True) -> str | None:
    """Return an error message if not even one checkpoint fits. Log a warning if fewer than `num_checkpoints` fit.

    Pass `shared=False` if the nodes do not all see the same folder. `need` is then this disk's estimated part,
    which is too uncertain to stop a job, so any shortage is only a warning.
    """
    usage = shutil.disk_usage(folder)
    if not usage.total or not num_checkpoints:  # Object stores report a size of 0.
        return None

    message = (
        f'--output_dir {folder} has {_format_size(usage.free)} free, and a checkpoint takes about '
        f'{_format_size(need.one_checkpoint)}.'
    )
    if not shared:
        message = (
            f'On {identity.node_name()}, {message} That size counts only the files on this disk, because the nodes '
            'do not all see the same folder.'
        )
    elif usage.free < need.one_checkpoint:
        return (
            f'{message} Free some space, or choose another folder. If the file system reports a wrong size, set '
            'SWIFT_GUARD_DISABLE=output-dir-check.'
        )

    if usage.free < need.all_checkpoints:
        logger.warning(
            f'{message} This run needs room for {num_checkpoints} checkpoint(s), which take about '
            f'{_format_size(need.all_checkpoints)}, so a save may fail. Free some space, or keep fewer checkpoints '
            'with --save_total_limit.'
        )
    return None


def _format_size(num_bytes: float) -> str:
    if num_bytes >= _GIB:
        return f'{num_bytes / _GIB:.1f} GiB'
    return f'{num_bytes / _MIB:.1f} MiB'
