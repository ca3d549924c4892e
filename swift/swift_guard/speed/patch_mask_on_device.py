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
    fault='Without `--padding_free`, the collator builds a mask of rows x length x length on the host. Long batches '
    'spend seconds and gigabytes on it, in the loader and on the way to the device.',
    retire_when='ms-swift passes lengths, and no dense mask.',
    contract={
        'data_collator': 'A padded batch has no `attention_mask` until `get_batch`. The patch steps aside for a '
        "plugin's callback, template, loader or step."
    },
    fault_in={'swift.template.base:Template': '_data_collator', 'swift.megatron.trainers.utils': 'prepare_batch'},
    swaps={'swift.template.base': 'torch'},
    needs={
        'swift.megatron.trainers.utils': '_should_use_npu_generated_attention_mask',
        'swift.megatron.callbacks': 'megatron_callbacks_map',
    },
)
_WIDTH = 'swift_guard_mask_width'
_MASK_PATH = (*user_code.LOADER_PATH, *user_code.ITERATOR_PATH, 'train_step', 'evaluate')


def _ones(*args: Any, **options: Any) -> Tensor:
    """The mask gets a shape and no memory."""
    if options == {'dtype': torch.bool} and isinstance(args[0], tuple) and len(args[0]) == 3:
        options['device'] = 'meta'
    return torch.ones(*args, **options)


@dataclass
class WithoutMask:
    collate: Original[Batch]

    def __call__(self, rows: list[Row], **options: object) -> Batch:
        with swapped(swift.template.base, torch=Overlay(swift.template.base.torch, ones=_ones)):
            batch = self.collate(rows, **options)
        if getattr(batch.get('attention_mask'), 'is_meta', False):
            batch[_WIDTH] = batch.pop('attention_mask').shape[-1]
        return batch


def _reads_the_mask(template: Template) -> bool:
    own = type(template).__mro__[: type(template).__mro__.index(swift.template.Template)]
    collators = (value for kind in own for name, value in vars(kind).items() if 'collator' in name)
    return any('attention_mask' in each.__code__.co_consts for each in collators if hasattr(each, '__code__'))


@PATCH.wraps(f'{TRAINER}._get_data_collator')
def leave_the_mask_out(original: Original[Original[Batch]], self: Trainer) -> Original[Batch]:
    args, template = self.args, self.template
    if args.padding_free or args.task_type != 'causal_lm' or args.rlhf_type not in (None, 'dpo'):
        return original(self)
    plugin = (
        user_code.in_step(self, also=_MASK_PATH)
        or user_code.in_callbacks(args.callbacks)
        or foreign_file(template, args.external_plugins)
    )
    if plugin and is_rank_zero():
        logger.info(f'Attention masks are built on the host, as in unpatched ms-swift, because {plugin} may read them.')
    if plugin or _reads_the_mask(template):
        return original(self)
    return WithoutMask(original(self))


@PATCH.wraps('swift.megatron.trainers.utils:prepare_batch')
def build_it_here(original: Original[Batch], args: Arguments, data: Batch, vp_stage: int | None = None) -> Batch:
    """The same mask: true where a key lies after its query, or in the padding."""
    width = data.get(_WIDTH)
    if width and not swift.megatron.trainers.utils._should_use_npu_generated_attention_mask(args):
        keys = torch.arange(width, device=get_device())
        lengths = torch.tensor(data['seq_lens']).to(keys.device, non_blocking=True)
        data = {**data, 'attention_mask': keys >= torch.minimum(keys[:, None] + 1, lengths[:, None, None, None])}
    batch = original(args, data, vp_stage)
    batch.pop(_WIDTH, None)
    return batch
