"""mask-on-device: build the dense attention mask on the device, and not in the data loader.

Upstream: without `--padding_free`, `Template._data_collator` builds a boolean mask of the shape
[samples, 1, length, length] on the host. `prepare_batch` then copies the mask to the device.

Problem: the mask grows with the square of the length. Long batches spend seconds and gigabytes of host memory on it, so
the device waits for its data.

Fix: let the collator build the mask on torch's meta device, where it has a shape but no memory, and pass on only its
width. `prepare_batch` builds the same mask on the device, from the lengths of the samples.
"""

from dataclasses import dataclass
from typing import Any

from swift_guard import get_device
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Overlay, Patch, swapped, user_code
from swift_guard.patching.known_code import foreign_file
from swift_guard.upstream import TRAINER, Arguments, Batch, Original, Row, Template, Tensor, Trainer, swift, torch

PATCH = Patch(
    group='speed',
    fault='Without `--padding_free`, the collator builds a mask of samples x length x length on the host. Long batches '
    'spend seconds and gigabytes on that mask, in the data loader and in the copy to the device.',
    retire_when='ms-swift passes the lengths of the samples to the device, and no dense mask.',
    contract={
        'data_collator': 'A padded batch has no `attention_mask` until `get_batch`. The patch stays off if a plugin '
        'has code in a callback, the template, the data loader or the step.'
    },
    fault_in={'swift.template.base:Template': '_data_collator', 'swift.megatron.trainers.utils': 'prepare_batch'},
    swaps={'swift.template.base': 'torch'},
    needs={
        'swift.megatron.trainers.utils': '_should_use_npu_generated_attention_mask',
        'swift.megatron.callbacks': 'megatron_callbacks_map',
    },
)

# The key under which a batch carries the width of its mask, in place of the mask.
_WIDTH_KEY = 'swift_guard_mask_width'
# The trainer's methods that can see a batch before it has its mask.
_TRAINER_METHODS = (*user_code.LOADER_PATH, *user_code.ITERATOR_PATH, 'train_step', 'evaluate')


def _ones_with_mask_on_meta(*args: Any, **options: Any) -> Tensor:
    """Call `torch.ones`. The attention mask, which is recognised by its arguments, gets a shape but no memory."""
    is_mask = options == {'dtype': torch.bool} and isinstance(args[0], tuple) and len(args[0]) == 3
    if is_mask:
        options['device'] = 'meta'
    return torch.ones(*args, **options)


@dataclass
class CollatorWithoutMask:
    """Runs upstream's collator, and returns a batch that has the mask's width in place of the mask."""

    collate: Original[Batch]

    def __call__(self, rows: list[Row], **options: object) -> Batch:
        torch_with_meta_mask = Overlay(swift.template.base.torch, ones=_ones_with_mask_on_meta)
        with swapped(swift.template.base, torch=torch_with_meta_mask):
            batch = self.collate(rows, **options)
        if getattr(batch.get('attention_mask'), 'is_meta', False):
            batch[_WIDTH_KEY] = batch.pop('attention_mask').shape[-1]
        return batch


def _template_uses_mask(template: Template) -> bool:
    """Return whether a collator method of the template's own classes mentions the key 'attention_mask'."""
    classes = type(template).__mro__
    for subclass in classes[: classes.index(swift.template.Template)]:
        for name, method in vars(subclass).items():
            if 'collator' in name and hasattr(method, '__code__') and 'attention_mask' in method.__code__.co_consts:
                return True
    return False


@PATCH.wraps(f'{TRAINER}._get_data_collator')
def collate_without_mask(original: Original[Original[Batch]], self: Trainer) -> Original[Batch]:
    """Wrap the collator of a padded SFT or DPO job, unless other code may read the mask on the host."""
    args = self.args
    template = self.template
    if args.padding_free or args.task_type != 'causal_lm' or args.rlhf_type not in (None, 'dpo'):
        return original(self)
    plugin = (
        user_code.in_step(self, also=_TRAINER_METHODS)
        or user_code.in_callbacks(args.callbacks)
        or foreign_file(template, args.external_plugins)
    )
    if plugin and is_rank_zero():
        logger.info(f'Attention masks are built on the host, as in unpatched ms-swift, because {plugin} may read them.')
    if plugin or _template_uses_mask(template):
        return original(self)
    return CollatorWithoutMask(original(self))


def _build_mask(width: int, lengths: list[int]) -> Tensor:
    """Build upstream's mask, [samples, 1, query, key]. An entry is True if the key follows the query or is padding."""
    keys = torch.arange(width, device=get_device())
    lengths_on_device = torch.tensor(lengths).to(keys.device, non_blocking=True)
    queries = keys[:, None]
    visible_keys = torch.minimum(queries + 1, lengths_on_device[:, None, None, None])
    return keys >= visible_keys


@PATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def add_mask_on_device(original: Original[Batch], args: Arguments, data: Batch, vp_stage: int | None = None) -> Batch:
    """Add the mask that the collator has left out. Where upstream lets an NPU generate the mask, none is needed."""
    width = data.get(_WIDTH_KEY)
    if width and not swift.megatron.trainers.utils._should_use_npu_generated_attention_mask(args):
        data = {**data, 'attention_mask': _build_mask(width, data['seq_lens'])}
    batch = original(args, data, vp_stage)
    batch.pop(_WIDTH_KEY, None)
    return batch
