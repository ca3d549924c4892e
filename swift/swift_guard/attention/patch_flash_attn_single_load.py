"""flash-attn-single-load: load FlashAttention-3's interface only once, whichever of its two names is imported.

Upstream: Transformer Engine up to 2.14 imports `flash_attn_3.flash_attn_interface`, and its install hint tells users
to copy the interface file there. Later, `_patch_flash_attn` in mcore-bridge imports the top-level
`flash_attn_interface`. Python sees two different modules, and runs both files.

Problem: the file registers torch operators. When it runs a second time, torch frees the operators of the first run,
which Transformer Engine still holds. The first attention call then reads freed memory. Depending on what is in that
memory, the user sees `ValueError: basic_string::_M_create`, a segfault, or no error at all. So a trial call cannot
detect the fault, and a `try` block cannot recover from it.

Fix: choose one installed copy, and make the other name an alias of it. The operators are then registered only once.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from swift_guard.attention import fa3_layout
from swift_guard.patching import Patch
from swift_guard.patching.importer import synthetic_spec

PATCH = Patch(
    group='core',
    fault="FlashAttention-3's interface is imported twice, under two names, so Transformer Engine calls a freed "
    'operator. The result is `ValueError: basic_string::_M_create`, a segfault, or no error at all.',
    report='https://github.com/modelscope/ms-swift/issues/9123',
    retire_when='Transformer Engine, Megatron and mcore-bridge all import the interface under the same name.',
    contract={'flash_attn_interface': "Both of FlashAttention-3's module names give the same module."},
    before_ms_swift=True,  # a script may import Transformer Engine before ms-swift
)


@PATCH.provides(fa3_layout.TOP_LEVEL_NAME, fa3_layout.PACKAGED_NAME)
def alias_to_canonical_module(name: str) -> ModuleSpec | None:
    """Return a spec that makes `name` an alias of the chosen copy, or None to let Python import `name` as usual."""
    canonical_name = fa3_layout.canonical_name()
    if canonical_name is None:  # FlashAttention-3 is not installed
        return None
    if name == canonical_name:
        return None

    def replace_placeholder(placeholder: ModuleType) -> None:
        # An import returns whatever is in sys.modules after the module has run, so the placeholder is never seen.
        sys.modules[name] = import_module(canonical_name)

    return synthetic_spec(name, replace_placeholder)
