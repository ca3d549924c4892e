"""Let ms-swift and Megatron be imported on a torch that has no `torch.jit.script`.

They name that function at import, as older releases of Transformer Engine do, for small helpers that work
unchanged without it. torch 2.16 has removed it, so the import fails with AttributeError.

We supply a function that compiles nothing, while those modules are imported. Other code still sees torch as it is.
"""

from types import ModuleType

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import T, torch

PATCH = Patch(
    group='core',
    fault="On torch 2.16, ms-swift and Megatron cannot be imported: \"module 'torch.jit' has no attribute 'script'\".",
    retire_when='ms-swift and megatron-core stop using `torch.jit.script`.',
    versions=Versions('torch', '2.16'),
    restores={'torch.jit': 'script'},
    swaps={'torch.jit': 'script?'},
    before_ms_swift=True,  # a script may import Megatron first
)
_MODULES = (
    'swift.sequence_parallel.zigzag_ring_attn?',
    'megatron.core.jit',
    'transformer_engine.pytorch.jit',
    'transformer_engine.pytorch.quantization',
)
_imports_in_progress = 0  # one of these modules may import another


def _uncompiled(function: T) -> T:
    return function


@PATCH.before_import(*_MODULES)
def supply_script() -> None:
    global _imports_in_progress
    _imports_in_progress += 1
    vars(torch.jit).setdefault('script', _uncompiled)


@PATCH.after_import(*_MODULES)
def remove_script(module: ModuleType) -> None:
    global _imports_in_progress
    _imports_in_progress -= 1
    if not _imports_in_progress and vars(torch.jit).get('script') is _uncompiled:
        del vars(torch.jit)['script']
