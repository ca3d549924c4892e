"""Stop a job that asks for SWIFT_GUARD_RESUME=auto where the `auto-resume` patch is off.

Such a job would start at step 0 beside its own checkpoints, and ms-swift's rotation would then delete them. These hooks
stay active even with every fix switched off.
"""

import argparse
import sys
from pathlib import Path

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Hooks, patch_named, status
from swift_guard.run import resume
from swift_guard.upstream import Arguments, Original

HOOKS = Hooks('resume-guard')
_AUTO_RESUME = 'auto-resume'


def _cannot_resume() -> bool:
    patch = patch_named(_AUTO_RESUME)
    return patch.turned_on() and not patch.enabled()


def _refusal(danger: str) -> SwiftGuardError:
    reason = status.of(patch_named(_AUTO_RESUME)).reason
    return SwiftGuardError(
        f'{settings.RESUME.as_set()} cannot resume this job, because the patch {_AUTO_RESUME} is off. '
        f'{reason}\n{danger} Remove that cause, or unset {settings.RESUME.name} and resume by '
        'hand: pass --mcore_model CHECKPOINT (with LoRA, --mcore_adapter) and --finetune false.'
    )


def _stop_over_checkpoints(output_dir: Path) -> None:
    for run in (output_dir, *resume.run_folders(output_dir, versioned=True)):
        if any(run.glob('checkpoint-*')):
            raise _refusal(f'{run} holds checkpoints. The job would start at step 0, and could delete them.')


@HOOKS.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_output_dir')
def check_output_dir(original: Original[None], self: Arguments) -> None:
    if _cannot_resume():
        _stop_over_checkpoints(resume.output_dir_of(self))
    original(self)


def require_hooks() -> None:
    """Stop at once on an ms-swift in which the wrapper above cannot look for checkpoints."""
    if _cannot_resume() and not HOOKS.enabled():
        raise _refusal('The job would start at step 0, and could delete its earlier checkpoints.')


def check_command_line() -> None:
    """Look for checkpoints in a job of ms-swift 5, which does not call the function wrapped above."""
    if _cannot_resume():
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument('--output_dir', '--output-dir', type=Path, default=Path('output'))
        _stop_over_checkpoints(parser.parse_known_args(sys.argv[1:])[0].output_dir.expanduser())
