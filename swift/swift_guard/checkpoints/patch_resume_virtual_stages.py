from contextlib import ExitStack
from functools import partial

from swift_guard.patching import Patch, swapped
from swift_guard.upstream import Arguments, Model, Original, T

PATCH = Patch(
    group='crashes',
    fault='A LoRA run with virtual pipeline stages cannot load its own checkpoint: "Missing key(s) in state_dict".',
    retire_when='ms-swift loads several model chunks as leniently as it loads one.',
    swaps={'megatron.core.distributed.data_parallel_base:_BaseDataParallel': 'load_state_dict'},
)


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint')
def load_part_of_each_chunk(
    original: Original[T], args: Arguments, ddp_models: list[Model], *others: object, **kwargs: object
) -> T:
    """Such a checkpoint holds the adapter or the base weights, and never both."""
    with ExitStack() as stack:
        for chunk in ddp_models if args.tuner_type != 'full' else ():
            stack.enter_context(swapped(chunk, load_state_dict=partial(chunk.load_state_dict, strict=False)))
        return original(args, ddp_models, *others, **kwargs)
