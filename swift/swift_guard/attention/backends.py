"""Name Transformer Engine's attention backends, and find out which one it uses.

The names are the values of `--attention_backend`:

    flash_2, flash_3, flash_4    one version of flash attention
    flash                        any version of flash attention, which Transformer Engine chooses
    fused                        cuDNN
    unfused                      plain PyTorch
    auto                         any of these, which Transformer Engine chooses
"""

import sys
from typing import Any

from swift_guard.patching.versions import installed_version

# Two modules of Transformer Engine. The first chooses a backend, and the second caches that choice and calls it.
_PACKAGE = 'transformer_engine.pytorch.attention.dot_product_attention'
UTILS = f'{_PACKAGE}.utils'
DISPATCHER = f'{_PACKAGE}.dot_product_attention'

# For each version of flash attention, the attribute of `FlashAttentionUtils` that says whether it is installed.
FLASH_FLAGS = {'flash_2': 'is_installed', 'flash_3': 'v3_is_installed', 'flash_4': 'v4_is_installed'}

# For each family of backends, the environment variable that allows it (1) or forbids it (0). Megatron sets these from
# --attention_backend when it builds a model, and raises if one is already set to another value.
FAMILY_VARIABLES = {'flash': 'NVTE_FLASH_ATTN', 'fused': 'NVTE_FUSED_ATTN', 'unfused': 'NVTE_UNFUSED_ATTN'}

_REMEDIES = {
    'flash_2': 'rebuild flash-attn for the installed torch: pip install --force-reinstall --no-deps '
    '--no-build-isolation --no-cache-dir flash-attn',
    'flash_3': 'rebuild FlashAttention-3 (hopper/ in the flash-attention repository) for the installed torch, '
    'and delete any copy of flash_attn_interface.py that was made by hand',
    'flash_4': 'reinstall the flash-attn-4 release that the installed Transformer Engine asks for',
    'fused': 'install a cuDNN release that the installed Transformer Engine supports (packed input needs 9.6 or newer)',
}
_GENERAL_REMEDY = 'install a flash-attn release that the installed Transformer Engine supports'
_LIBRARIES = ('torch', 'transformer-engine', 'flash-attn', 'flash-attn-3', 'flash-attn-4')


def remedy(backend: str) -> str:
    """Return how to repair a backend, as a clause that can follow "To fix it, "."""
    return _REMEDIES.get(backend, _GENERAL_REMEDY)


def family(backend: str) -> str:
    """Return Megatron's name for a backend, which has no version: `flash` for `flash_3`."""
    return backend.partition('_')[0]


def native_te_loaded() -> bool:
    """Return whether the real Transformer Engine is imported, and not the portable or MindSpeed's replacement."""
    return UTILS in sys.modules


def environment_for(backend: str) -> dict[str, str]:
    """Return the environment variables that allow only this backend's family. `auto` allows every family."""
    environment = {}
    for name, variable in FAMILY_VARIABLES.items():
        allowed = family(backend) in (name, 'auto')
        environment[variable] = '1' if allowed else '0'
    return environment


def name_of(use_flash: bool, flash_version: Any, use_fused: bool, use_unfused: bool) -> str | None:
    """Return the name of the backend that Transformer Engine has chosen, or None if it has found no usable one."""
    if use_flash:
        return f'flash_{flash_version.major}'
    if use_fused:
        return 'fused'
    if use_unfused:
        return 'unfused'
    return None


def last_used() -> str | None:
    """Return the backend that Transformer Engine last chose in this process, or None if it has chosen none."""
    if DISPATCHER not in sys.modules:
        return None
    cached_choice = sys.modules[DISPATCHER]._attention_backends
    return name_of(
        use_flash=cached_choice['use_flash_attention'],
        flash_version=cached_choice['flash_attention_backend'],
        use_fused=cached_choice['use_fused_attention'],
        use_unfused=cached_choice['use_unfused_attention'],
    )


def describe_versions() -> str:
    """Return the versions of the installed attention libraries, such as `torch 2.8.0, flash-attn 2.8.3`."""
    descriptions = []
    for library in _LIBRARIES:
        version = installed_version(library)
        if version:
            descriptions.append(f'{library} {version}')
    return ', '.join(descriptions)
