"""swift-guard fixes faults in ms-swift's Megatron training, by patching ms-swift while it is imported.

The three core fixes are in `placement/`, `datasets/` and `attention/`. docs/architecture.md explains the other folders.
The names in `__all__` are the public Python API. They import the rest only when called, to keep this import cheap.
"""

from importlib import import_module

from swift_guard.errors import SwiftGuardError

__version__ = '0.2.0'
__all__ = ['SwiftGuardError', 'activate', 'active_patches', 'get_device']


def activate() -> None:
    """Turn the patches on in an interpreter that skips `.pth` files. Call this before importing `swift`."""
    import_module('swift_guard.activation').activate()


def active_patches() -> list[str]:
    """Return the sorted names of the patches that are on in this process."""
    return import_module('swift_guard.run.record').active_patches()


def get_device() -> str:
    """Return this rank's device with its type and index: `cuda:3`, `npu:3` or `cpu`."""
    return import_module('swift_guard.device').get_device()
