"""The child process of `swift-guard doctor`. It imports the Megatron stack as a rank does, and writes a JSON report.

Usage: python -m swift_guard.preflight.import_check REPORT_PATH
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import swift_guard
from swift_guard.attention import backends, operators
from swift_guard.patches import PATCHES
from swift_guard.preflight import linear_attention
from swift_guard.upstream import Json


def _patched_modules() -> list[str]:
    """Return the names of the modules in which an enabled patch wraps a function, without duplicates."""
    modules = []
    for patch in PATCHES:
        if patch.enabled():
            modules += [wrap.module for wrap in patch.chosen_wraps()]
    return list(dict.fromkeys(modules))


def main(report_path: str) -> None:
    """Import the stack and write the report. If an import fails, there is no report."""
    swift_guard.activate()
    import_module('swift.megatron')
    import_module('mcore_bridge')
    for module in _patched_modules():
        if module.partition('.')[0] in sys.modules:  # a job that does not use MindSpeed never imports it
            import_module(module)

    report: Json = {'stale': [str(operator) for operator in operators.find_stale()], 'backends': [], 'fla': None}
    if backends.native_te_loaded():
        flash_utils = sys.modules[backends.UTILS].FlashAttentionUtils
        flash_backends = [name for name, flag in backends.FLASH_FLAGS.items() if getattr(flash_utils, flag, False)]
        report['backends'] = [*flash_backends, 'fused']
        report['fla'] = vars(linear_attention.check())
    Path(report_path).write_text(json.dumps(report))


if __name__ == '__main__':
    main(sys.argv[1])
