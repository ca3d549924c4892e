"""Whether the output folder can take the checkpoints."""

import os
import shutil
import tempfile
from pathlib import Path

from swift_guard.cluster import identity
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.upstream import Arguments, Model, as_built, mpu


def require_writable(folder: str) -> None:
    """It need not exist yet."""
    path = Path(folder).expanduser().absolute()
    try:
        with tempfile.TemporaryFile(dir=next(each for each in (path, *path.parents) if each.exists())) as probe:
            os.write(probe.fileno(), b'.')
    except OSError as error:
        raise SwiftGuardError(
            f'Cannot write to --output_dir {folder} on {identity.node_name()}: {error.strerror}. '
            'Fix that, or choose another folder.'
        ) from None


def share_of_a_checkpoint(args: Arguments, models: list[Model]) -> float:
    """This rank's bytes, on the low side. Each parameter is divided among the ranks that hold a copy."""
    state = sum(dtype.itemsize for dtype in (args.main_params_dtype, args.exp_avg_dtype, args.exp_avg_sq_dtype))
    total = 0.0
    for parameter in (as_built(parameter) for model in models for parameter in model.parameters()):
        if getattr(parameter, 'allreduce', True):
            copies = mpu.get_data_parallel_world_size(with_context_parallel=True)
            copies *= 1 if getattr(parameter, 'tensor_model_parallel', False) else args.tensor_model_parallel_size
        else:
            copies = mpu.get_expert_data_parallel_world_size()
        saved = parameter.requires_grad or args.tuner_type == 'full'
        forms = saved * (args.save_safetensors + (not (args.save_safetensors and args.no_save_optim)))
        forms += args.tuner_type != 'full' and args.save_safetensors and args.merge_lora
        optimized = parameter.requires_grad and not args.no_save_optim
        total += parameter.numel() / copies * (forms * parameter.element_size() + optimized * state)
    return total


def _size(count: float) -> str:
    return f'{count / 2**30:.1f} GiB' if count >= 2**30 else f'{count / 2**20:.1f} MiB'


def shortage(folder: str, checkpoint_bytes: float, to_write: int, *, certain: bool = True) -> str | None:
    """Why not even one checkpoint fits. If only some of `to_write` do, or if not `certain`, that is a warning."""
    total, _, free = shutil.disk_usage(folder)
    if not total or not to_write:  # object stores report no size
        return None
    facts = f'--output_dir {folder} has {_size(free)} free, and a checkpoint takes about {_size(checkpoint_bytes)}.'
    if not certain:
        facts = f'On {identity.node_name()}, {facts} That is its share, as the nodes do not all see one folder.'
    elif free < checkpoint_bytes:
        return (
            f'{facts} Free some space or choose another folder. If its file system reports a wrong size, set '
            'SWIFT_GUARD_DISABLE=output-dir-check.'
        )
    if free < to_write * checkpoint_bytes:
        logger.warning(f'{facts} This run needs room for {to_write}. Free some space, or lower --save_total_limit.')
    return None
