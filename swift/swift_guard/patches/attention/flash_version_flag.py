from collections.abc import Callable
from importlib import import_module
from typing import Any

from swift_guard.attention import backends
from swift_guard.patching import Patch

PATCH = Patch(
    'flash-version-flag',
    fault='`--attention_backend flash_2` and `flash_3` raise `AttributeError` on Transformer Engine up to 2.14.',
    retire_when='ms-swift stops reading `v4_is_installed` where it does not exist.',
)


@PATCH.wraps('swift.megatron.arguments.megatron_args:MegatronArguments._init_attention_backend')
def declare_missing_versions(original: Callable[..., None], self: Any) -> None:
    if self.attention_backend in backends.FLASH_FLAGS and backends.native_te_loaded():
        utils = import_module(backends.UTILS).FlashAttentionUtils
        utils.v4_is_installed = getattr(utils, 'v4_is_installed', False)
    original(self)
