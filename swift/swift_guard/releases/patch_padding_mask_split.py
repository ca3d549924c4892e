"""Cut the attention mask of a padded batch for context parallelism, where mcore-bridge no longer does.

mcore-bridge 1.8 finds the padding in the mask, and expects the mask to be cut like the tokens, along both of its axes.
ms-swift 4.6 passes the full mask. A MoE job with a balancing loss, or any job with `--mlp_padding_free`, then fails on
a shape mismatch in its first step. We cut the mask after ms-swift has cut the rest of the batch.
"""

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Arguments, Batch, Original, later_flag, mcore_bridge

_MODULE = 'swift.megatron.utils.megatron_lm_utils'
PATCH = Patch(
    group='crashes',
    fault='With mcore-bridge 1.8, `--padding_free false` and context parallelism, the padding mask is too long for '
    "each rank's tokens. The balancing loss and `--mlp_padding_free` fail on it.",
    retire_when='ms-swift cuts the mask.',
    versions=Versions('mcore-bridge', '1.8'),
    fault_in={'mcore_bridge.model.gpt_model:GPTModel': 'forward', _MODULE: 'get_batch_on_this_cp_rank'},
    needs={'mcore_bridge': 'split_cp_inputs'},
)


@PATCH.wraps(f'{_MODULE}:get_batch_on_this_cp_rank')
def cut_the_mask_too(original: Original[Batch], args: Arguments, batch: Batch) -> Batch:
    batch = original(args, batch)
    mask = batch.get('attention_mask')
    # On an NPU, ms-swift has cut the queries, and MindSpeed's kernel needs all of the keys.
    if args.context_parallel_size > 1 and mask is not None and mask.ndim == 4 and mask.shape[-2] == mask.shape[-1]:
        for axis in (-2, -1):
            mask = mcore_bridge.split_cp_inputs(mask, None, axis, later_flag(args, 'cp_partition_mode'))
        batch['attention_mask'] = mask
    return batch
