"""fla-modules: keep three modules of fla (flash-linear-attention) importable under their old names.

Upstream: for Qwen3.5's gated delta net, Megatron and mcore-bridge import kernels from `fla.modules.l2norm`,
`fla.modules.convolution` and `fla.modules.conv.causal_conv1d`. They take an `ImportError` to mean that fla is missing.

Problem: fla-core 0.6.1 has moved these modules. The job stops with "FLA is not installed", although fla is installed.

Fix: where an old name no longer exists, make it an alias of the new module.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from swift_guard.patching import Patch
from swift_guard.patching.importer import synthetic_spec
from swift_guard.patching.locating import find_real_spec

PATCH = Patch(
    group='crashes',
    fault='fla-core 0.6.1 has moved three modules that Megatron and mcore-bridge import, so Qwen3.5 stops with '
    '"FLA is not installed".',
    retire_when='Megatron and mcore-bridge import the modules under their new names.',
    before_ms_swift=True,  # a script may import Megatron before ms-swift
)

# The old name of each module, and its name in fla-core 0.6.1.
_NEW_NAMES = {
    'fla.modules.l2norm': 'fla.modules.norm.l2norm',
    'fla.modules.convolution': 'fla.modules.causal_conv1d',
    'fla.modules.conv.causal_conv1d': 'fla.modules.causal_conv1d',
}
# Python imports this package before the last of the old names, so it must exist too.
_REMOVED_PACKAGE = 'fla.modules.conv'


@PATCH.provides(*_NEW_NAMES, _REMOVED_PACKAGE)
def alias_to_moved_module(name: str) -> ModuleSpec | None:
    """Return a spec that makes an old name an alias of the new module, or None if the installed fla needs no alias."""
    old_submodule = name.removeprefix('fla.modules.').partition('.')[0]
    has_moved = not _fla_modules_has(old_submodule) and _fla_modules_has('causal_conv1d')
    if not has_moved:
        return None
    if name == _REMOVED_PACKAGE:
        return synthetic_spec(name, lambda empty_package: None, is_package=True)

    def replace_placeholder(placeholder: ModuleType) -> None:
        # An import returns whatever is in sys.modules after the module has run, so the placeholder is never seen.
        sys.modules[name] = import_module(_NEW_NAMES[name])

    return synthetic_spec(name, replace_placeholder)


def _fla_modules_has(submodule: str) -> bool:
    """Return whether the installed `fla.modules` package has this direct submodule. Aliases do not count."""
    return find_real_spec(f'fla.modules.{submodule}', sys.modules['fla.modules'].__path__) is not None
