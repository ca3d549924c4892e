"""Write the run record, swift_guard.json: the versions, device, patches and settings that a run used."""

import platform
from pathlib import Path

import swift_guard
from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.files import write_json
from swift_guard.patching import Patch, status
from swift_guard.patching.importer import installed_finder
from swift_guard.patching.versions import installed_version
from swift_guard.upstream import Json

FILE_NAME = 'swift_guard.json'
FORMAT_VERSION = 1
MARKER_KEY = 'record'  # the key under which a checkpoint's completion marker holds `essentials()`
# The packages whose versions are recorded.
DISTRIBUTIONS = (
    'ms-swift',
    'mcore-bridge',
    'megatron-core',
    'torch',
    'transformers',
    'datasets',
    'filelock',
    'peft',
    'transformer-engine',
    'flash-attn',
    'flash-attn-3',
    'flash-attn-4',
    'fla-core',
    'triton',
    'tilelang',
    'torch-npu',
    'mindspeed',
)

# The sections that patches have added so far. Each write replaces the file, so it must repeat them.
_sections: Json = {}


def _installed_patches() -> list[Patch]:
    """Return all patches, on or off. The list is empty if swift-guard is not active in this process."""
    finder = installed_finder()
    if finder is None:
        return []
    finder.load_deferred()
    return [hooks for hooks in finder.hook_sets if isinstance(hooks, Patch)]


def active_patches() -> list[str]:
    """Return the sorted names of the patches that are on in this process."""
    return sorted(patch.name for patch in _installed_patches() if patch.is_on())


def versions() -> dict[str, str | None]:
    """Return the version of each relevant package, or None for a package that is not installed."""
    by_name: dict[str, str | None] = {'swift-guard': swift_guard.__version__, 'python': platform.python_version()}
    for name in DISTRIBUTIONS:
        by_name[name] = installed_version(name)
    return by_name


def kernels() -> str:
    """Return 'torch' if the portable backend supplies the kernels, and 'native' otherwise."""
    return 'torch' if settings.portable_kernels() else 'native'


def essentials() -> Json:
    """Return the part of the record that an audit needs. Each checkpoint keeps it, because checkpoints get moved."""
    return {'versions': versions(), 'patches': active_patches(), 'settings': settings.values()}


def _reasons_for_being_off() -> dict[str, str | None]:
    off_patches = status.off_patches(_installed_patches())
    return {name: patch_status.reason for name, patch_status in off_patches.items()}


def write(output_dir: str, **sections: object) -> None:
    """Add sections to the run record, and write it. Only rank 0 writes."""
    _sections.update(sections)
    if not is_rank_zero():
        return
    header = {
        'format_version': FORMAT_VERSION,
        'versions': versions(),
        'device': swift_guard.get_device().partition(':')[0],
        'kernels': kernels(),
        'patches': active_patches(),
        'off': _reasons_for_being_off(),
        'enabled': sorted(settings.ENABLE.get()),
        'disabled': sorted(settings.DISABLE.get()),
        'settings': settings.values(),
        'implied': settings.implied_by_fast(),
    }
    write_json(Path(output_dir, FILE_NAME), {**header, **_sections})
