import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from swift_guard.attention import fa3_layout
from swift_guard.patching import Patch
from swift_guard.patching.importer import synthetic_spec

PATCH = Patch(
    group='core',
    fault="FlashAttention-3's interface runs twice under two names, which leaves Transformer Engine calling a freed "
    'operator: `ValueError: basic_string::_M_create`, a segfault, or no error at all.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='Transformer Engine, Megatron and mcore-bridge all import one name.',
    contract={'flash_attn_interface': "Both of FlashAttention-3's module names give the same module."},
    before_ms_swift=True,  # a script may import Transformer Engine first
)


@PATCH.provides(fa3_layout.TOP_LEVEL, fa3_layout.PACKAGED)
def alias(name: str) -> ModuleSpec | None:
    canonical = fa3_layout.canonical_name()
    if canonical is None or canonical == name:
        return None

    def stand_aside(placeholder: ModuleType) -> None:
        sys.modules[name] = import_module(canonical)

    return synthetic_spec(name, stand_aside)
