"""SWIFT_GUARD_MODE: check a script's jobs in place of running them. It holds even with every fix switched off."""

import os
import sys
from collections.abc import Callable
from typing import Any

from swift_guard import settings
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Hooks
from swift_guard.patching.temporary import swapped

HOOKS = Hooks('mode')
# Without the working folder on the path, where a checkout of upstream would hide the installed one.
_SWIFT_GUARD = (
    'import sys; sys.path = [*filter(None, sys.path)]; from swift_guard.cli.main import main; sys.exit(main())'
)


@HOOKS.wraps('swift.cli.main:cli_main')
def check_instead(original: Callable[..., None], route_mapping: Any = None, is_megatron: bool = False) -> None:
    from swift.cli import main as upstream

    launch_arguments = upstream.get_torchrun_args

    def divert() -> Any:
        """The last thing that upstream asks before it launches. By then a YAML file's ENV block has been read."""
        if (mode := settings.MODE.get()) == 'train':
            return launch_arguments()
        if not is_megatron or sys.argv[1] == 'export':
            name = 'megatron' if is_megatron else 'swift'
            print(f'swift-guard: `{name} {sys.argv[1]}` is skipped, as {settings.MODE.name}={mode}.', file=sys.stderr)
            raise SystemExit(0)
        # A new interpreter: this one has chosen its hooks for an accelerator.
        os.execv(sys.executable, [sys.executable, '-c', _SWIFT_GUARD, mode, 'megatron', *sys.argv[1:]])

    with swapped(upstream, get_torchrun_args=divert):
        original(route_mapping, is_megatron)


@HOOKS.before_import('swift.megatron')
def refuse_other_launchers() -> None:
    if (mode := settings.MODE.get()) != 'train':
        raise SwiftGuardError(
            f'{settings.MODE.name}={mode} works through the `megatron` command, and this job was started another way. '
            f'Run `swift-guard {mode} megatron ...`, or unset the variable to train.'
        )
