from importlib import import_module

from swift_guard.attention import backends
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Arguments, Original

PATCH = Patch(
    group='core',
    fault='`--attention_backend flash_2` and `flash_3` raise `AttributeError` on Transformer Engine up to 2.14.',
    retire_when='ms-swift stops reading `v4_is_installed` where it does not exist.',
    versions=Versions('ms-swift', '4.3'),  # earlier releases do not have these values
    swaps={f'{backends.UTILS}:FlashAttentionUtils': 'v4_is_installed?'},
)


@PATCH.wraps('swift.megatron.arguments.megatron_args:MegatronArguments._init_attention_backend')
def declare_missing_versions(original: Original[None], self: Arguments) -> None:
    if self.attention_backend in backends.FLASH_FLAGS and backends.native_te_loaded():
        utils = import_module(backends.UTILS).FlashAttentionUtils
        utils.v4_is_installed = getattr(utils, 'v4_is_installed', False)
    original(self)
