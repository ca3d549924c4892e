"""mode: with SWIFT_GUARD_MODE, check the jobs of an unchanged script and do not train them.

Upstream: `swift.cli.main.cli_main` reads a YAML file if one is given, calls `get_torchrun_args`, and starts the ranks.

Problem: the command of a job is usually inside a shell script. To run `swift-guard plan`, `rehearse` or `verify` on
that job, the user would have to edit the script or copy the command out of it.

Fix: unless SWIFT_GUARD_MODE is `train`, replace the launcher's process with that check at the call of
`get_torchrun_args`. The script's other ms-swift commands are skipped, and training that is started in any other way is
refused. This hook stays active even with SWIFT_GUARD_DISABLE=all, so a job that should be checked never trains.
"""

import os
import sys

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Hooks, swapped
from swift_guard.upstream import Original, T, swift

HOOKS = Hooks('mode', swaps={'swift.cli.main': 'get_torchrun_args'})

# The `swift-guard` command, as a program for `python -c`. That option puts the working folder on the import path, as an
# empty string. The program removes it, because a checkout of ms-swift in that folder would hide the installed one.
_SWIFT_GUARD_COMMAND = (
    'import sys; sys.path = [*filter(None, sys.path)]; from swift_guard.cli.main import main; sys.exit(main())'
)


@HOOKS.wraps('swift.cli.main:cli_main')
def check_instead_of_training(
    original: Original[None], route_mapping: object = None, is_megatron: bool = False
) -> None:
    """Run upstream's launcher, and intercept it just before it starts the ranks."""
    get_torchrun_args = swift.cli.main.get_torchrun_args

    def intercept_launch() -> object:
        """Return torchrun's arguments in `train` mode. In any other mode, do not return.

        The mode is read only now, because upstream has just applied the ENV block of a YAML file, which may set it.
        """
        mode = settings.MODE.get()
        if mode == 'train':
            return get_torchrun_args()
        command = sys.argv[1]
        if not is_megatron or command == 'export':
            program = 'megatron' if is_megatron else 'swift'
            print(
                f'swift-guard: `{program} {command}` is skipped, because {settings.MODE.name}={mode} checks only '
                f'Megatron training jobs. To run it, unset {settings.MODE.name}.',
                file=sys.stderr,
            )
            raise SystemExit(0)
        # The check needs a new interpreter, because this one has already chosen its hooks for an accelerator.
        os.execv(sys.executable, [sys.executable, '-c', _SWIFT_GUARD_COMMAND, mode, 'megatron', *sys.argv[1:]])

    with swapped(swift.cli.main, get_torchrun_args=intercept_launch):
        original(route_mapping, is_megatron)


@HOOKS.wraps('swift.trainers.mixin:SwiftMixin.train')
def refuse_other_trainers(original: Original[T], *args: object, **kwargs: object) -> T:
    """Keep ms-swift's trainers for transformers from training, unless the mode is `train`."""
    refuse_to_train()
    return original(*args, **kwargs)


def require_hooks() -> None:
    """Raise if SWIFT_GUARD_MODE asks for a check, but this hook is incompatible with the installed ms-swift.

    Without the hook, the job would train instead of being checked.
    """
    if not HOOKS.enabled():
        refuse_to_train('swift-guard cannot intercept that command in this release of ms-swift')


def refuse_to_train(obstacle: str = 'this job was started in another way') -> None:
    """Raise unless SWIFT_GUARD_MODE is `train`. `obstacle` says why the job cannot be checked instead."""
    mode = settings.MODE.get()
    if mode != 'train':
        raise SwiftGuardError(
            f'{settings.MODE.name}={mode} works through the `megatron` command, but {obstacle}. '
            f'To check the job, run `swift-guard {mode} megatron ...`. To train, unset {settings.MODE.name}.'
        )
