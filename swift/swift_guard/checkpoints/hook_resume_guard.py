"""resume-guard: stop a job that sets SWIFT_GUARD_RESUME=auto if the `auto-resume` patch is off.

Upstream: ms-swift does not know this setting. It starts at step 0, and with `--save_total_limit`, `_rotate_checkpoints`
deletes the oldest checkpoints in the run's folder.

Problem: `auto-resume` can be off, for example after an upgrade of ms-swift or because of SWIFT_GUARD_DISABLE. A job
that relies on it would then start again beside its own checkpoints, and could delete them.

Fix: stop such a job if its output folder holds checkpoints, before anything is written. This hook stays active even
with SWIFT_GUARD_DISABLE=all.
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


@HOOKS.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments._init_output_dir')
def check_output_dir(original: Original[None], self: Arguments) -> None:
    if _resume_is_requested_but_off():
        _require_no_checkpoints(resume.output_dir_of(self))
    original(self)


def require_hooks() -> None:
    """Stop the job at once if `check_output_dir` is needed, but cannot be applied to the installed ms-swift."""
    if _resume_is_requested_but_off() and not HOOKS.enabled():
        raise _cannot_resume_error('The job would start at step 0, and could delete its earlier checkpoints.')


def check_command_line() -> None:
    """Raise if an automatic resume is requested, its patch is off, and --output_dir holds checkpoints.

    This check is for ms-swift 5, which does not call `_init_output_dir`, so `check_output_dir` never runs there.
    """
    if not _resume_is_requested_but_off():
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument('--output_dir', '--output-dir', type=Path, default=Path('output'))
    options, _ = parser.parse_known_args(sys.argv[1:])
    _require_no_checkpoints(options.output_dir.expanduser())


def _resume_is_requested_but_off() -> bool:
    patch = patch_named(_AUTO_RESUME)
    return patch.turned_on() and not patch.enabled()


def _require_no_checkpoints(output_dir: Path) -> None:
    for folder in [output_dir, *resume.run_folders(output_dir, versioned=True)]:
        if resume.has_checkpoints(folder):
            raise _cannot_resume_error(
                f'{folder} holds checkpoints. The job would start at step 0, and could delete them.'
            )


def _cannot_resume_error(consequence: str) -> SwiftGuardError:
    reason = status.of(patch_named(_AUTO_RESUME)).reason
    return SwiftGuardError(
        f'{settings.RESUME.as_set()} cannot resume this job, because the patch {_AUTO_RESUME} is off. {reason}\n'
        f'{consequence} Fix the cause above, or unset {settings.RESUME.name} and resume manually: pass '
        '--mcore_model CHECKPOINT (with LoRA, --mcore_adapter) and --finetune false.'
    )
