from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from swift_guard.patching import Patch
from swift_guard.patching.temporary import swapped

PATCH = Patch(
    'resume-virtual-stages',
    fault='A LoRA run with virtual pipeline stages cannot load its own checkpoint: "Missing key(s) in state_dict".',
    retire_when='ms-swift loads several model chunks as leniently as it loads one.',
)


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint')
def load_part_of_each_chunk(
    original: Callable[..., Any], args: Any, ddp_models: Any, *others: Any, **kwargs: Any
) -> Any:
    """Such a checkpoint holds the adapter or the base weights, and never both."""
    with ExitStack() as stack:
        for chunk in ddp_models if args.tuner_type != 'full' else ():
            stack.enter_context(swapped(chunk, load_state_dict=partial(chunk.load_state_dict, strict=False)))
        return original(args, ddp_models, *others, **kwargs)
