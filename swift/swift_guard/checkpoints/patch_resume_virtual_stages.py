"""resume-virtual-stages: let a LoRA job with virtual pipeline stages load its checkpoints.

Upstream: `load_mcore_checkpoint` loads a single model with `strict=False`. With virtual pipeline stages, each rank has
several model chunks, and those are loaded strictly.

Problem: in a LoRA job, a checkpoint holds either the adapter or the base weights, and never both. So strict loading
fails with "Missing key(s) in state_dict".

Fix: in a LoRA job, load every chunk with `strict=False`.
"""

from contextlib import ExitStack
from functools import partial

from swift_guard.patching import Patch, swapped
from swift_guard.upstream import Arguments, Model, Original, T

PATCH = Patch(
    group='crashes',
    fault='A LoRA run with virtual pipeline stages cannot load its own checkpoint: "Missing key(s) in state_dict".',
    retire_when='ms-swift loads several model chunks with `strict=False`, as it does a single one.',
    swaps={'megatron.core.distributed.data_parallel_base:_BaseDataParallel': 'load_state_dict'},
)


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint')
def allow_missing_keys(
    original: Original[T], args: Arguments, ddp_models: list[Model], *others: object, **kwargs: object
) -> T:
    """Make each model chunk of a LoRA job accept a state dict that holds only some of its weights."""
    with ExitStack() as stack:
        if args.tuner_type != 'full':
            for chunk in ddp_models:
                stack.enter_context(swapped(chunk, load_state_dict=partial(chunk.load_state_dict, strict=False)))
        return original(args, ddp_models, *others, **kwargs)
