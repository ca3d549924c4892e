"""padding-mask-split: split the attention mask of a padded batch for context parallelism.

Upstream: mcore-bridge 1.8's `GPTModel.forward` finds the pad tokens in the attention mask. It expects the mask to be
split like the tokens already, along both of its axes. ms-swift 4.6's `get_batch_on_this_cp_rank` passes the full mask.

Problem: the padding mask is longer than the rank's tokens. A MoE job with a load-balancing loss, or any job with
`--mlp_padding_free`, fails on a shape mismatch in its first step.

Fix: split the mask after ms-swift has split the rest of the batch.
"""

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Arguments, Batch, Original, later_flag, mcore_bridge

_MODULE = 'swift.megatron.utils.megatron_lm_utils'

PATCH = Patch(
    group='crashes',
    fault='With mcore-bridge 1.8, `--padding_free false` and context parallelism, the padding mask is too long for '
    "each rank's tokens. The MoE load-balancing loss and `--mlp_padding_free` then fail on a shape mismatch.",
    retire_when='ms-swift splits the attention mask for context parallelism.',
    versions=Versions('mcore-bridge', '1.8'),
    fault_in={'mcore_bridge.model.gpt_model:GPTModel': 'forward', _MODULE: 'get_batch_on_this_cp_rank'},
    needs={'mcore_bridge': 'split_cp_inputs'},
)


@PATCH.wraps(f'{_MODULE}:get_batch_on_this_cp_rank')
def split_attention_mask(original: Original[Batch], args: Arguments, batch: Batch) -> Batch:
    """Return this context-parallel rank's part of the batch, with the mask split in the same way as the tokens."""
    batch = original(args, batch)
    mask = batch.get('attention_mask')  # [batch, 1, queries, keys]
    if args.context_parallel_size <= 1 or mask is None or mask.ndim != 4:
        return batch
    if mask.shape[-2] != mask.shape[-1]:
        # On an NPU, ms-swift has already split the queries, and MindSpeed's kernel needs all of the keys.
        return batch

    partition_mode = later_flag(args, 'cp_partition_mode')
    cu_seqlens = None  # a padded batch has no packed sequences
    for axis in (-2, -1):
        mask = mcore_bridge.split_cp_inputs(mask, cu_seqlens, axis, partition_mode)
    batch['attention_mask'] = mask
    return batch
