"""Run in a child by the doctor: import the stack as a rank does, with every patch's target, and report as JSON."""

import json
import sys
from importlib import import_module
from pathlib import Path

import swift_guard
from swift_guard.attention import backends, operators
from swift_guard.patches import PATCHES
from swift_guard.preflight import linear_attention
from swift_guard.upstream import Json


def main(report: str) -> None:
    swift_guard.activate()
    import_module('swift.megatron')
    import_module('mcore_bridge')
    for module in dict.fromkeys(wrap.module for patch in PATCHES if patch.enabled() for wrap in patch.chosen_wraps()):
        import_module(module)
    facts: Json = {'stale': [str(each) for each in operators.find_stale()], 'backends': [], 'fla': None}
    if backends.native_te_loaded():
        utils = sys.modules[backends.UTILS].FlashAttentionUtils
        flash = [name for name, flag in backends.FLASH_FLAGS.items() if getattr(utils, flag, False)]
        facts.update(backends=[*flash, 'fused'], fla=vars(linear_attention.check()))
    Path(report).write_text(json.dumps(facts))


if __name__ == '__main__':
    main(sys.argv[1])
