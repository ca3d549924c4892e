"""Decide whether a job can load the optimizer state in a checkpoint."""

import enum
from collections.abc import Iterable

from swift_guard.upstream import Flags

# Megatron's formats of optimizer state that can be loaded under any parallel layout.
_RESHARDABLE_FORMATS = ('fully_reshardable', 'fully_sharded_model_space', 'fsdp_dtensor')
# The flags that select those formats.
_RESHARDABLE_FLAGS = ('dist_ckpt_optim_fully_reshardable', 'dist_ckpt_save_pre_mcore_014', 'use_megatron_fsdp')

# These flags must always stay the same.
_OPTIMIZER_FLAGS = ('optimizer', 'use_distributed_optimizer')

# By default the state is saved as each rank's flat buffers. These flags decide which parameter lies where in them.
_LAYOUT_FLAGS = (
    'tensor_model_parallel_size',
    'pipeline_model_parallel_size',
    'virtual_pipeline_model_parallel_size',
    'decoder_first_pipeline_num_layers',
    'decoder_last_pipeline_num_layers',
    'pipeline_model_parallel_layout',
    'account_for_embedding_in_pipeline_split',
    'account_for_loss_in_pipeline_split',
    'expert_model_parallel_size',
    'expert_tensor_parallel_size',
)

# These flags decide how the master weights are stored. Those are the optimizer's precise copy of the model's weights.
_MASTER_WEIGHT_FLAGS = (
    'use_precision_aware_optimizer',
    'optimizer_cpu_offload',
    'main_params_dtype',
    'bf16',
    'fp16',
    'fp8_recipe',
)

_REMEDY = 'pass --no_load_optim true, which keeps the weights, the step and the data position and resets the optimizer'


class _MasterFormat(enum.Enum):
    """What an optimizer saves as its master weights."""

    FULL = enum.auto()  # The weights' values. Every job can load these.
    REMAINDERS = enum.auto()  # Only the 16 bits that rounding fp32 to bf16 removes.
    NEVER_UPDATED = enum.auto()  # An outdated copy, because Adam updates the model's fp32 weights directly.


def find_incompatibility(saved: Flags, current: Flags, state_format: str | None) -> str | None:
    """Return why the optimizer state cannot be restored, with the remedies. Return None if it can be.

    `saved` and `current` are the flags of the job that saved the checkpoint and of this job.
    """
    if saved.get('no_save_optim'):
        return f'it was saved with --no_save_optim true. To continue, {_REMEDY}.'

    has_flat_buffers = current['use_distributed_optimizer'] and state_format not in _RESHARDABLE_FORMATS
    second_master_is_missing = has_flat_buffers and _has_second_master(current) and not _has_second_master(saved)

    must_match = list(_OPTIMIZER_FLAGS)
    if _would_misread_masters(saved, current) or second_master_is_missing:
        must_match.extend(_MASTER_WEIGHT_FLAGS)
    changes = _describe_changes(saved, current, must_match)
    if changes:
        return f'it was saved with {changes}. Use the saved values, or {_REMEDY}.'

    if has_flat_buffers:
        changes = _describe_changes(saved, current, _LAYOUT_FLAGS)
        if changes:
            return (
                f'it was saved with {changes}. Use the saved values, or {_REMEDY}. To change the layout and keep the '
                'optimizer state, first save once more under the old layout, with '
                '--dist_ckpt_optim_fully_reshardable true.'
            )
    return None


def describe_misread_masters(saved: Flags, current: Flags) -> str:
    """List the changed flags if the job would misread the saved master weights. Otherwise return ''."""
    if saved.get('no_save_optim') or not _would_misread_masters(saved, current):
        return ''
    return _describe_changes(saved, current, _MASTER_WEIGHT_FLAGS)


def describe_moved_state(saved: Flags, current: Flags) -> str:
    """List the changed flags that move parameters within the saved flat buffers, from two args.json files alone."""
    is_reshardable = any(saved.get(flag) for flag in _RESHARDABLE_FLAGS)
    if saved.get('no_save_optim') or is_reshardable or not current.get('use_distributed_optimizer'):
        return ''
    return _describe_changes(saved, current, _LAYOUT_FLAGS)


def _would_misread_masters(saved: Flags, current: Flags) -> bool:
    """Return whether the formats differ. Megatron's loader takes the saved master weights for the job's own format."""
    return _master_format(saved) not in (_MasterFormat.FULL, _master_format(current))


def _master_format(flags: Flags) -> _MasterFormat:
    """Return the format of the master weights in a job with these flags."""
    # Megatron and the offloading optimizer keep full values. Only Transformer Engine's Adam has other formats.
    kept_by_adam = flags.get('use_precision_aware_optimizer') and not flags.get('optimizer_cpu_offload')
    if not kept_by_adam:
        return _MasterFormat.FULL
    masters_in_fp32 = _as_text(flags.get('main_params_dtype')) == 'float32'
    if masters_in_fp32 and flags.get('fp8_recipe') not in (None, 'delayed'):  # Megatron keeps them in this case too.
        return _MasterFormat.FULL

    if flags.get('bf16'):
        return _MasterFormat.REMAINDERS if masters_in_fp32 else _MasterFormat.FULL
    if flags.get('fp16'):
        return _MasterFormat.FULL
    return _MasterFormat.NEVER_UPDATED


def _has_second_master(flags: Flags) -> bool:
    """Return whether the offloading optimizer keeps master weights of its own, in addition to Megatron's."""
    return bool(flags.get('optimizer_cpu_offload') and not flags.get('use_precision_aware_optimizer'))


def _describe_changes(saved: Flags, current: Flags, names: Iterable[str]) -> str:
    """List those of the named flags that have changed, with both values. Return '' if none has."""
    changes = []
    for name in names:
        if name not in saved:
            continue
        old = _as_text(saved[name])
        new = _as_text(current.get(name))
        if old != new:
            changes.append(f'--{name} {old} (now {new})')
    return ', '.join(changes)


def _as_text(value: object) -> str:
    """Return a flag's value as text. A checkpoint holds `float32` where the job has `torch.float32`."""
    return str(value).removeprefix('torch.')
