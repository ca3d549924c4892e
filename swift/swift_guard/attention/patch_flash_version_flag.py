"""flash-version-flag: make `--attention_backend flash_2` and `flash_3` work with Transformer Engine up to 2.14.

Upstream: for these values, `_init_attention_backend` asks Transformer Engine's `FlashAttentionUtils` which versions of
flash attention are installed. It always reads `v4_is_installed` too.

Problem: Transformer Engine up to 2.14 does not have that attribute, so the job stops at once with `AttributeError`.
That blocks `--attention_backend flash_2`, the usual workaround for a broken FlashAttention-3.

Fix: where the attribute is missing, set it to False before upstream reads it.
"""

from importlib import import_module

from swift_guard.attention import backends
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Arguments, Original

PATCH = Patch(
    group='core',
    fault='`--attention_backend flash_2` and `flash_3` raise `AttributeError` with Transformer Engine up to 2.14.',
    retire_when='ms-swift stops reading `v4_is_installed` where it does not exist.',
    versions=Versions('ms-swift', '4.3'),  # earlier releases do not accept these values of the flag
    swaps={f'{backends.UTILS}:FlashAttentionUtils': 'v4_is_installed?'},
)


@PATCH.wraps('swift.megatron.arguments.megatron_args:MegatronArguments._init_attention_backend')
def add_missing_v4_attribute(original: Original[None], self: Arguments) -> None:
    """Say that FlashAttention-4 is not installed, if Transformer Engine is too old to know of it."""
    if self.attention_backend in backends.FLASH_FLAGS and backends.native_te_loaded():
        flash_utils = import_module(backends.UTILS).FlashAttentionUtils
        if not hasattr(flash_utils, 'v4_is_installed'):
            flash_utils.v4_is_installed = False
    original(self)
