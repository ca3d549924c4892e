import io
from typing import Any

from swift_guard.cluster.barrier import gathered
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import Arguments, Json, Original, T, mpu, swift, torch

_MODULE = 'swift.megatron.utils.megatron_lm_utils'
PATCH = Patch(
    group='results',
    fault="A checkpoint keeps only the first data-parallel rank's random state, though batches of different lengths "
    'move the states apart. After a resume the other ranks draw other dropout masks than they would have.',
    retire_when="ms-swift saves every rank's random state.",
    changes_numbers='The dropout masks after a resume.',
    fault_in={_MODULE: '_get_rng_state'},
    swaps={_MODULE: 'dist_checkpointing'},
)


@PATCH.wraps(f'{_MODULE}:_get_rng_state')
def save_every_ranks(original: Original[Any], *args: object, **kwargs: object) -> Any:
    """Store the states in upstream's own format for ranks that are seeded apart. Unpatched ms-swift reads the first."""
    sharded = original(*args, **kwargs)
    own = getattr(sharded, 'data', None)  # FSDP's checkpoints have another format
    if isinstance(own, list) and len(own) == 1 and mpu.get_data_parallel_world_size() > 1:
        # As bytes, because some releases of torch and Megatron refuse to unpickle a tensor that was gathered.
        sharded.data = [_from_bytes(each) for each in gathered(_to_bytes(own[0]), mpu.get_data_parallel_group())]
    return sharded


def _to_bytes(state: Json) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def _from_bytes(saved: bytes) -> Json:
    return torch.load(io.BytesIO(saved), weights_only=False)  # numpy's state is not a tensor


@PATCH.wraps(f'{_MODULE}:load_mcore_checkpoint')
def load_this_ranks(original: Original[T], args: Arguments, *others: object, **kwargs: object) -> T:
    reader = swift.megatron.utils.megatron_lm_utils.dist_checkpointing

    def load(*load_args: object, **load_kwargs: object) -> Json:
        state = reader.load(*load_args, **load_kwargs)
        if len(states := state.get('rng_state') or ()) == (size := mpu.get_data_parallel_world_size()):
            state['rng_state'] = [states[mpu.get_data_parallel_rank()]] * size
        return state

    with swapped(swift.megatron.utils.megatron_lm_utils, dist_checkpointing=Overlay(reader, load=load)):
        return original(args, *others, **kwargs)
