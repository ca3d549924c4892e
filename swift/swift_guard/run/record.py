"""What a run ran on: swift_guard.json in its output folder."""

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
DISTRIBUTIONS = (
    *('ms-swift', 'mcore-bridge', 'megatron-core', 'torch', 'transformers', 'datasets', 'filelock', 'peft'),
    *('transformer-engine', 'flash-attn', 'flash-attn-3', 'flash-attn-4', 'fla-core', 'triton', 'tilelang'),
    *('torch-npu', 'mindspeed'),
)

_sections: Json = {}


def _installed_patches() -> list[Patch]:
    finder = installed_finder()
    if finder is None:
        return []
    finder.load_deferred()
    return [hooks for hooks in finder.hook_sets if isinstance(hooks, Patch)]


def active_patches() -> list[str]:
    return sorted(patch.name for patch in _installed_patches() if patch.is_on())


def versions() -> dict[str, str | None]:
    own = {'swift-guard': swift_guard.__version__, 'python': platform.python_version()}
    return {**own, **{name: installed_version(name) for name in DISTRIBUTIONS}}


def write(output_dir: str, **sections: object) -> None:
    """Add sections to the run's record. Only rank 0 writes."""
    _sections.update(sections)
    if is_rank_zero():
        header = {
            'format_version': FORMAT_VERSION,
            'versions': versions(),
            'device': swift_guard.get_device().partition(':')[0],
            'kernels': kernels(),
            'patches': active_patches(),
            'off': {name: found.reason for name, found in status.off_patches(_installed_patches()).items()},
            'enabled': sorted(settings.ENABLE.get()),
            'disabled': sorted(settings.DISABLE.get()),
            'settings': settings.values(),
        }
        write_json(Path(output_dir, FILE_NAME), {**header, **_sections})


def kernels() -> str:
    return 'torch' if settings.portable_kernels() else 'native'
