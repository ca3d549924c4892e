"""torch-jit-script: let ms-swift and Megatron be imported with a torch that has no `torch.jit.script`.

Upstream: ms-swift's `zigzag_ring_attn` uses `torch.jit.script` while it is imported. So do some releases of
`megatron.core.jit` and of Transformer Engine. They use it for small helpers that also work without being compiled.

Problem: torch 2.16 has removed the function, so the import fails with "module 'torch.jit' has no attribute 'script'".

Fix: while those modules are imported, supply a function that compiles nothing. Other code sees torch unchanged.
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

# The modules that use `torch.jit.script` while they are imported.
_MODULES = (
    'swift.sequence_parallel.zigzag_ring_attn?',
    'megatron.core.jit',
    'transformer_engine.pytorch.jit',
    'transformer_engine.pytorch.quantization',
)
# One of those modules may import another, so the replacement is removed only when the outermost import ends.
_imports_in_progress = 0


def _uncompiled(function: T) -> T:
    """Take the place of `torch.jit.script`, and return the function as it is."""
    return function


@PATCH.before_import(*_MODULES)
def add_script() -> None:
    """Set `torch.jit.script` to a function that compiles nothing, unless torch already has one."""
    global _imports_in_progress
    _imports_in_progress += 1
    vars(torch.jit).setdefault('script', _uncompiled)


@PATCH.after_import(*_MODULES)
def remove_script(module: ModuleType) -> None:
    """Remove our `torch.jit.script` once no module that needs it is still being imported."""
    global _imports_in_progress
    _imports_in_progress -= 1
    if _imports_in_progress == 0 and vars(torch.jit).get('script') is _uncompiled:
        del vars(torch.jit)['script']
