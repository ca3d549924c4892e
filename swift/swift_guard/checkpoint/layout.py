"""Whether a checkpoint's optimizer state fits the job that wants to resume from it."""

from collections.abc import Mapping
from typing import Any

Flags = Mapping[str, Any]

_RESHARDABLE = ('fully_reshardable', 'fully_sharded_model_space', 'fsdp_dtensor')
_OPTIMIZER_FLAGS = ('optimizer', 'use_distributed_optimizer')
# By default the state is saved as each rank's flat buffers, and these flags decide what lies where in them.
_BUFFER_FLAGS = (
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
_WITHOUT_STATE = 'pass --no_load_optim true to keep the weights, step and data position and restart the optimizer'


def obstacle(saved: Flags, now: Flags, state_format: str | None) -> str | None:
    """Why the optimizer state cannot be restored, with the remedies."""
    if saved.get('no_save_optim'):
        return f'it was saved with --no_save_optim true. To go on, {_WITHOUT_STATE}.'
    if changes := _changes(saved, now, _OPTIMIZER_FLAGS):
        return f'it was saved with {changes}. Use the saved values, or {_WITHOUT_STATE}.'
    flat = now['use_distributed_optimizer'] and state_format not in _RESHARDABLE
    if flat and (changes := _changes(saved, now, _BUFFER_FLAGS)):
        return (
            f'it was saved with {changes}. Use the saved values, or {_WITHOUT_STATE}. To change the layout and keep '
            'the optimizer, first save once more under the old one with --dist_ckpt_optim_fully_reshardable true.'
        )
    return None


def _changes(saved: Flags, now: Flags, names: tuple[str, ...]) -> str:
    changed = [name for name in names if name in saved and str(saved[name]) != str(now.get(name))]
    return ', '.join(f'--{name} {saved[name]} (now {now.get(name)})' for name in changed)
