"""Transformer Engine's attention backends: naming them, and making TE use one."""

import sys
from typing import Any

from swift_guard.patching.versions import installed_version

_PACKAGE = 'transformer_engine.pytorch.attention.dot_product_attention'
UTILS = f'{_PACKAGE}.utils'
DISPATCHER = f'{_PACKAGE}.dot_product_attention'

FLASH_FLAGS = {'flash_2': 'is_installed', 'flash_3': 'v3_is_installed', 'flash_4': 'v4_is_installed'}
# Megatron sets these from --attention_backend when it builds a model, and refuses any that disagree.
SWITCHES = {'flash': 'NVTE_FLASH_ATTN', 'fused': 'NVTE_FUSED_ATTN', 'unfused': 'NVTE_UNFUSED_ATTN'}
REMEDIES = {
    'flash_2': 'rebuild flash-attn for this torch: pip install --force-reinstall --no-deps --no-build-isolation '
    '--no-cache-dir flash-attn',
    'flash_3': 'rebuild FlashAttention-3 (hopper/ in the flash-attention repository) for this torch, '
    'and delete any hand-made copy of flash_attn_interface.py',
    'flash_4': 'reinstall the flash-attn-4 release that this Transformer Engine names',
    'fused': 'install a cuDNN that this Transformer Engine supports (packed input needs 9.6 or newer)',
}
_GENERAL_REMEDY = 'install a flash-attn that this Transformer Engine supports'


def remedy(backend: str) -> str:
    return REMEDIES.get(backend, _GENERAL_REMEDY)


def family(backend: str) -> str:
    """`flash_3` gives `flash`, which is what Megatron calls it."""
    return backend.partition('_')[0]


def native_te_loaded() -> bool:
    """False for the portable kernels and for MindSpeed's imitation."""
    return UTILS in sys.modules


def environment(backend: str) -> dict[str, str]:
    return {variable: str(int(family(backend) in (name, 'auto'))) for name, variable in SWITCHES.items()}


def name_of(use_flash: bool, flash_version: Any, use_fused: bool, use_unfused: bool) -> str | None:
    if use_flash:
        return f'flash_{flash_version.major}'
    return 'fused' if use_fused else 'unfused' if use_unfused else None


def last_used() -> str | None:
    if DISPATCHER not in sys.modules:
        return None
    cache = sys.modules[DISPATCHER]._attention_backends
    keys = ('use_flash_attention', 'flash_attention_backend', 'use_fused_attention', 'use_unfused_attention')
    return name_of(*(cache[key] for key in keys))


def stack() -> str:
    names = ('torch', 'transformer-engine', 'flash-attn', 'flash-attn-3', 'flash-attn-4')
    return ', '.join(f'{name} {version}' for name in names if (version := installed_version(name)))
