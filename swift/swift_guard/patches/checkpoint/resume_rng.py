from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch
from swift_guard.patching.temporary import Overlay, swapped

PATCH = Patch(
    'resume-rng',
    fault="A checkpoint keeps only the first data-parallel rank's random state, though batches of different lengths "
    'move the states apart. After a resume the other ranks draw other dropout masks than they would have.',
    retire_when="ms-swift saves every rank's random state.",
)
_MODULE = 'swift.megatron.utils.megatron_lm_utils'


@PATCH.wraps(f'{_MODULE}:_get_rng_state')
def save_every_ranks(
    original: Callable[..., Any], fsdp_dtensor: bool = False, data_parallel_random_init: bool = False
) -> Any:
    """In upstream's own form for ranks that are seeded apart, of which stock reads the first."""
    return original(fsdp_dtensor, data_parallel_random_init or not fsdp_dtensor)


@PATCH.wraps(f'{_MODULE}:load_mcore_checkpoint')
def load_this_ranks(original: Callable[..., Any], args: Any, *others: Any, **kwargs: Any) -> Any:
    from megatron.core import mpu
    from swift.megatron.utils import megatron_lm_utils as upstream

    reader = upstream.dist_checkpointing

    def load(*load_args: Any, **load_kwargs: Any) -> Any:
        state = reader.load(*load_args, **load_kwargs)
        if len(states := state.get('rng_state') or ()) == (size := mpu.get_data_parallel_world_size()):
            state['rng_state'] = [states[mpu.get_data_parallel_rank()]] * size
        return state

    with swapped(upstream, dist_checkpointing=Overlay(reader, load=load)):
        return original(args, *others, **kwargs)
