from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import Arguments, Json, Original, T, mpu, swift

_MODULE = 'swift.megatron.utils.megatron_lm_utils'
PATCH = Patch(
    fault="A checkpoint keeps only the first data-parallel rank's random state, though batches of different lengths "
    'move the states apart. After a resume the other ranks draw other dropout masks than they would have.',
    retire_when="ms-swift saves every rank's random state.",
    fault_in={_MODULE: '_get_rng_state'},
    swaps={_MODULE: 'dist_checkpointing'},
)


@PATCH.wraps(f'{_MODULE}:_get_rng_state')
def save_every_ranks(original: Original[T], fsdp_dtensor: bool = False, data_parallel_random_init: bool = False) -> T:
    """In upstream's own form for ranks that are seeded apart, of which stock reads the first."""
    return original(fsdp_dtensor, data_parallel_random_init or not fsdp_dtensor)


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
