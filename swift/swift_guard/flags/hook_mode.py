"""SWIFT_GUARD_MODE: check a script's jobs in place of running them. It holds even with every fix switched off."""

import os
import sys

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Hooks, swapped
from swift_guard.upstream import Original, T, swift

HOOKS = Hooks('mode', swaps={'swift.cli.main': 'get_torchrun_args'})
# Without the working folder on the path, where a checkout of upstream would hide the installed one.
_CHECK = 'import sys; sys.path = [*filter(None, sys.path)]; from swift_guard.cli.main import main; sys.exit(main())'


@HOOKS.wraps('swift.cli.main:cli_main')
def check_instead(original: Original[None], route_mapping: object = None, is_megatron: bool = False) -> None:
    launch_arguments = swift.cli.main.get_torchrun_args

    def divert() -> object:
        """The last thing that upstream asks before it launches. By then a YAML file's ENV block has been read."""
        if (mode := settings.MODE.get()) == 'train':
            return launch_arguments()
        if not is_megatron or sys.argv[1] == 'export':
            name = 'megatron' if is_megatron else 'swift'
            print(f'swift-guard: `{name} {sys.argv[1]}` is skipped, as {settings.MODE.name}={mode}.', file=sys.stderr)
            raise SystemExit(0)
        # A new interpreter: this one has chosen its hooks for an accelerator.
        os.execv(sys.executable, [sys.executable, '-c', _CHECK, mode, 'megatron', *sys.argv[1:]])

    with swapped(swift.cli.main, get_torchrun_args=divert):
        original(route_mapping, is_megatron)


@HOOKS.wraps('swift.trainers.mixin:SwiftMixin.train')
def refuse_the_other_trainers(original: Original[T], *args: object, **kwargs: object) -> T:
    refuse_to_train()
    return original(*args, **kwargs)


def require_hooks() -> None:
    if not HOOKS.enabled():
        refuse_to_train('this ms-swift cannot be stopped short of training')


def refuse_to_train(obstacle: str = 'this job was started another way') -> None:
    if (mode := settings.MODE.get()) != 'train':
        raise SwiftGuardError(
            f'{settings.MODE.name}={mode} works through the `megatron` command, and {obstacle}. '
            f'Run `swift-guard {mode} megatron ...`, or unset the variable to train.'
        )
