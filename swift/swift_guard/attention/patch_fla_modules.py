import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from swift_guard.patching import Patch
from swift_guard.patching.importer import synthetic_spec
from swift_guard.patching.locating import find_real_spec

PATCH = Patch(
    group='crashes',
    fault='fla-core 0.6.1 moved three modules that Megatron and mcore-bridge import, so Qwen3.5 stops with '
    '"FLA is not installed".',
    retire_when='Megatron and mcore-bridge import the new names.',
    before_ms_swift=True,  # a script may import Megatron first
)

_MOVED = {
    'fla.modules.l2norm': 'fla.modules.norm.l2norm',
    'fla.modules.convolution': 'fla.modules.causal_conv1d',
    'fla.modules.conv.causal_conv1d': 'fla.modules.causal_conv1d',
}


def _exists(child: str) -> bool:
    return find_real_spec(f'fla.modules.{child}', sys.modules['fla.modules'].__path__) is not None


@PATCH.provides(*_MOVED, 'fla.modules.conv')
def alias(name: str) -> ModuleSpec | None:
    if _exists(name.split('.')[2]) or not _exists('causal_conv1d'):
        return None
    if name not in _MOVED:
        return synthetic_spec(name, lambda package: None, is_package=True)

    def stand_aside(placeholder: ModuleType) -> None:
        sys.modules[name] = import_module(_MOVED[name])

    return synthetic_spec(name, stand_aside)
