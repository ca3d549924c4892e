"""Say that a run is patched: one log line, and swift_guard.json in its output folder."""

import contextlib
import json
import os
import platform
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import swift_guard
from swift_guard import settings
from swift_guard.cluster import node_facts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Hooks, Patch
from swift_guard.patching.importer import installed_finder
from swift_guard.patching.versions import installed_version

FILE_NAME = 'swift_guard.json'
FORMAT_VERSION = 1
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

HOOKS = Hooks('run-record')
_sections: dict[str, Any] = {}


def active_patches() -> list[str]:
    finder = installed_finder()
    hook_sets = finder.hook_sets if finder else []
    return [hooks.name for hooks in hook_sets if isinstance(hooks, Patch) and hooks.enabled()]


def versions() -> dict[str, str | None]:
    own = {'swift-guard': swift_guard.__version__, 'python': platform.python_version()}
    return {**own, **{name: installed_version(name) for name in DISTRIBUTIONS}}


def write_json(path: Path, content: dict[str, Any], *, durable: bool = False) -> None:
    """Whole or not at all, whenever the process dies. If `durable`, whenever the machine does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f'.{path.name}.{uuid.uuid4().hex}')
    try:
        unfinished.write_text(json.dumps(content, indent=2) + '\n', encoding='utf-8')
        if durable:
            flush_to_disk(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    if durable:
        flush_to_disk(path.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with contextlib.suppress(OSError):  # not every file system can
        os.fsync(descriptor)
    os.close(descriptor)


def write(output_dir: str, **sections: Any) -> None:
    """Add sections to the run's record. Only rank 0 writes."""
    _sections.update(sections)
    if is_rank_zero():
        header = {
            'format_version': FORMAT_VERSION,
            'versions': versions(),
            'device': swift_guard.get_device().partition(':')[0],
            'kernels': _kernels(),
            'patches': active_patches(),
            'disabled': sorted(settings.DISABLE.get()),
            'settings': settings.values(),
        }
        write_json(Path(output_dir, FILE_NAME), {**header, **_sections})


def _kernels() -> str:
    return 'torch' if settings.portable_kernels() else 'native'


@HOOKS.wraps('swift.pipelines.base:SwiftPipeline.main')
def _announce(original: Callable[..., Any], self: Any) -> Any:
    from swift.pipelines import SwiftSft

    if is_rank_zero():
        for warning in settings.unknown_variables():
            logger.warning(warning)
        off = ', '.join(sorted(settings.DISABLE.get())) or 'none'
        logger.info(
            f'swift-guard {swift_guard.__version__} is active: {len(active_patches())} patches on, off: {off}; '
            f'device {swift_guard.get_device()}, {_kernels()} kernels.'
        )
    if isinstance(self, SwiftSft):
        write(self.args.output_dir)
        # Even with every fix off, so that the other nodes can tell.
        node_facts.answer({'versions': versions(), 'patches': active_patches(), 'settings': settings.values()})
    return original(self)
