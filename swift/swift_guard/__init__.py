"""ms-swift with its Megatron faults fixed, applied as upstream is imported."""

from importlib import import_module

from swift_guard.errors import SwiftGuardError

__version__ = '0.2.0'
__all__ = ['SwiftGuardError', 'activate', 'active_patches', 'get_device']


def activate() -> None:
    """Switch the patches on where `.pth` files are skipped. Call it before importing `swift`."""
    import_module('swift_guard.activation').activate()


def active_patches() -> list[str]:
    """The names of the fixes that are on in this process."""
    return import_module('swift_guard.run.record').active_patches()


def get_device() -> str:
    """This rank's device in full: `cuda:3`, `npu:3` or `cpu`."""
    return import_module('swift_guard.device').get_device()
