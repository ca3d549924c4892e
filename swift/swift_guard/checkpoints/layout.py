"""Whether a checkpoint's optimizer state fits the job that wants to resume from it."""

from swift_guard.upstream import Flags

_RESHARDABLE = ('fully_reshardable', 'fully_sharded_model_space', 'fsdp_dtensor')
_OPTIMIZER_FLAGS = ('optimizer', 'use_distributed_optimizer')
# By default the state is saved as each rank's flat buffers, and these flags decide what lies where in them.
_BUFFER_FLAGS = (
    'tensor_model_parallel_size', 'pipeline_model_parallel_size', 'virtual_pipeline_model_parallel_size',
    'decoder_first_pipeline_num_layers', 'decoder_last_pipeline_num_layers', 'pipeline_model_parallel_layout',
    'account_for_embedding_in_pipeline_split', 'account_for_loss_in_pipeline_split', 'expert_model_parallel_size',
    'expert_tensor_parallel_size',
)  # fmt: skip
# These decide how the master weights are stored.
_MASTER_FLAGS = (
    'use_precision_aware_optimizer', 'optimizer_cpu_offload', 'main_params_dtype', 'bf16', 'fp16', 'fp8_recipe',
)  # fmt: skip
_WITHOUT_STATE = 'pass --no_load_optim true to keep the weights, step and data position and restart the optimizer'


def obstacle(saved: Flags, now: Flags, state_format: str | None) -> str | None:
    """Why the optimizer state cannot be restored, with the remedies."""
    if saved.get('no_save_optim'):
        return f'it was saved with --no_save_optim true. To go on, {_WITHOUT_STATE}.'
    flat = now['use_distributed_optimizer'] and state_format not in _RESHARDABLE
    unreadable = _master_form(saved) not in ('whole', _master_form(now))
    incomplete = flat and _has_a_second_master(now) and not _has_a_second_master(saved)
    if changes := _changes(saved, now, _OPTIMIZER_FLAGS + (_MASTER_FLAGS if unreadable or incomplete else ())):
        return f'it was saved with {changes}. Use the saved values, or {_WITHOUT_STATE}.'
    if flat and (changes := _changes(saved, now, _BUFFER_FLAGS)):
        return (
            f'it was saved with {changes}. Use the saved values, or {_WITHOUT_STATE}. To change the layout and keep '
            'the optimizer, first save once more under the old one with --dist_ckpt_optim_fully_reshardable true.'
        )
    return None


def _master_form(flags: Flags) -> str:
    """The loader takes whatever was saved for the job's own form, and only whole weights suit every job."""
    in_fp32 = _text(flags.get('main_params_dtype')) == 'float32'
    kept_by_adam = flags.get('use_precision_aware_optimizer') and not flags.get('optimizer_cpu_offload')
    if not kept_by_adam or (in_fp32 and flags.get('fp8_recipe') not in (None, 'delayed')):
        return 'whole'
    if flags.get('bf16'):
        return 'what bf16 rounds off' if in_fp32 else 'whole'
    return 'whole' if flags.get('fp16') else 'never updated'  # Adam trains fp32 weights themselves


def _has_a_second_master(flags: Flags) -> bool:
    return bool(flags.get('optimizer_cpu_offload') and not flags.get('use_precision_aware_optimizer'))


def _changes(saved: Flags, now: Flags, names: tuple[str, ...]) -> str:
    changed = [name for name in names if name in saved and _text(saved[name]) != _text(now.get(name))]
    return ', '.join(f'--{name} {_text(saved[name])} (now {_text(now.get(name))})' for name in changed)


def _text(value: object) -> str:
    """A checkpoint holds a dtype's bare name."""
    return str(value).removeprefix('torch.')
