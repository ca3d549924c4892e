"""Classify the names of a checkpoint's tensors, and list many of them briefly."""

import re
from collections import defaultdict
from collections.abc import Iterable

from swift_guard.log import printable
from swift_guard.upstream import PEFT_PREFIX

_MAX_LISTED = 8  # kinds of names in one message

# The tensors of a checkpoint that no job needs.
HARMLESS = re.compile(
    r'(^|\.)(inv_freq|position_ids|masked_bias|_extra_state)$'  # buffers that the model computes itself
    r'|(^|\.)(talker|token2wav|code2wav)\.'  # the speech output of an Omni model, which is never trained
    r'|(_scale_inv|\.(weight|input|output|k|v|kv|q|prob)_(global_)?(scale(_2)?|zero_point))$'  # quantisation
)
OUTPUT_LAYER = re.compile(r'(^|\.)lm_head\.weight$')
TOWER = re.compile(r'(^|[._])(visual|vision|audio|projector|merger|mlp1)[._]')

_INDEX = re.compile(r'(?<=\.)\d+(?=\.|$)')
_UP_TO_FIRST_INDEX = re.compile(r'.*?\.\d+\.')
_MTP = re.compile(r'(^|\.)mtp[._]')
_ONLY_IN_MTP = re.compile(r'\.(eh_proj|enorm|hnorm)\.')


def layer_of(name: str) -> str:
    """Return a name up to its layer's number, such as `model.layers.3.`. Outside a layer, return the first part."""
    match = _UP_TO_FIRST_INDEX.match(name)
    if match:
        return match.group()
    return name.removeprefix(PEFT_PREFIX).partition('.')[0]


def in_mtp_layers(names: Iterable[str]) -> set[str]:
    """Return the names that belong to multi-token prediction, also where its layers are numbered like the others."""
    all_names = list(names)
    mtp_layers = {layer_of(name) for name in all_names if _ONLY_IN_MTP.search(name)}
    return {name for name in all_names if _MTP.search(name) or layer_of(name) in mtp_layers}


def listed(names: Iterable[str]) -> str:
    """Join the names for a message. Names that differ only in their numbers are given as one name and a count."""
    by_kind = defaultdict(list)
    for name in sorted(names):
        by_kind[_INDEX.sub('*', name)].append(name)

    parts = []
    for members in list(by_kind.values())[:_MAX_LISTED]:
        if len(members) == 1:
            parts.append(members[0])
        else:
            parts.append(f'{members[0]} (and {len(members) - 1:,} more like it)')
    if len(by_kind) > _MAX_LISTED:
        parts.append(f'and {len(by_kind) - _MAX_LISTED:,} other kinds')
    return printable(', '.join(parts))
