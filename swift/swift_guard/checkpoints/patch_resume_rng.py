"""resume-rng: save and restore the random state of every data-parallel rank.

Upstream: unless `--data_parallel_random_init` is set, `_get_rng_state` saves only the first data-parallel rank's random
state, and `load_mcore_checkpoint` gives that state to all of them.

Problem: the ranks start with the same state, but dropout draws one number per value, so batches of different lengths
move the states apart. After a resume, the other ranks draw other dropout masks than in an uninterrupted run.

Fix: save a list with every rank's state, which is upstream's own format for `--data_parallel_random_init`. Unpatched
ms-swift can still load such a checkpoint, and uses the first entry. When loading, give each rank its own entry.
"""

import io
from typing import Any

from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import Arguments, Json, Original, T, mpu, swift, torch

_MODULE = 'swift.megatron.utils.megatron_lm_utils'

PATCH = Patch(
    group='results',
    fault="A checkpoint keeps only the first data-parallel rank's random state, although batches of different lengths "
    'make the states differ. After a resume, the other ranks draw other dropout masks than in an uninterrupted run.',
    retire_when="ms-swift saves every rank's random state.",
    changes_numbers='The dropout masks after a resume.',
    fault_in={_MODULE: '_get_rng_state'},
    swaps={_MODULE: 'dist_checkpointing'},
)


@PATCH.wraps(f'{_MODULE}:_get_rng_state')
def gather_states_of_all_ranks(original: Original[Any], *args: object, **kwargs: object) -> Any:
    """Replace upstream's list of one random state with a list of every data-parallel rank's state."""
    sharded_object = original(*args, **kwargs)
    states = getattr(sharded_object, 'data', None)  # FSDP's checkpoints have another format, without `data`.
    if isinstance(states, list) and len(states) == 1 and mpu.get_data_parallel_world_size() > 1:
        # Send bytes, because some releases of torch and Megatron refuse to unpickle a tensor that was gathered.
        serialised_states = all_gather_objects(_to_bytes(states[0]), mpu.get_data_parallel_group())
        sharded_object.data = [_from_bytes(serialised) for serialised in serialised_states]
    return sharded_object


def _to_bytes(rng_state: Json) -> bytes:
    buffer = io.BytesIO()
    torch.save(rng_state, buffer)
    return buffer.getvalue()


def _from_bytes(serialised: bytes) -> Json:
    return torch.load(io.BytesIO(serialised), weights_only=False)  # NumPy's random state is not a tensor.


@PATCH.wraps(f'{_MODULE}:load_mcore_checkpoint')
def restore_state_of_this_rank(original: Original[T], args: Arguments, *others: object, **kwargs: object) -> T:
    """Make upstream restore this rank's own state, if the checkpoint has one state per data-parallel rank."""
    dist_checkpointing = swift.megatron.utils.megatron_lm_utils.dist_checkpointing

    def load(*load_args: object, **load_kwargs: object) -> Json:
        state_dict = dist_checkpointing.load(*load_args, **load_kwargs)
        rng_states = state_dict.get('rng_state') or []
        dp_size = mpu.get_data_parallel_world_size()
        if len(rng_states) == dp_size:
            # Upstream reads either the first entry or this rank's entry, so fill the list with this rank's state.
            state_dict['rng_state'] = [rng_states[mpu.get_data_parallel_rank()]] * dp_size
        return state_dict

    with swapped(swift.megatron.utils.megatron_lm_utils, dist_checkpointing=Overlay(dist_checkpointing, load=load)):
        return original(args, *others, **kwargs)
