"""checkpoint-checksums: detect weight files that have changed since they were saved.

Upstream: `load_mcore_checkpoint` loads whatever the files hold. Nothing records what they held when they were saved.

Problem: if a disk or a copy has damaged a checkpoint, the job either trains on wrong weights without a warning, or
crashes in the same place at every restart.

Fix: after each save, compute the files' checksums in the background (see checksums.py). Verify them before a resume.
An automatic resume then falls back to the checkpoint before the damaged one, and a manual resume stops with an error.
"""

import math
from collections.abc import Iterator
from pathlib import Path

from swift_guard import SwiftGuardError, settings
from swift_guard.checkpoints import checksums
from swift_guard.cluster import sigterm
from swift_guard.patching import Patch, events
from swift_guard.run import completion, resume
from swift_guard.upstream import Arguments, Original, T

PATCH = Patch(
    group='supervision',
    fault='A job resumes from a checkpoint that was damaged on disk without a warning, or crashes at every restart.',
    retire_when='Megatron verifies the files that it loads.',
    contract={'finalize_training': 'The function returns only when the last checksums are written.'},
    stops_job='The job would resume from a checkpoint whose files have changed.',
    helped_by={'preemption': 'after SIGTERM, the job waits only briefly for the last checksums'},
    requires={'whole-checkpoints': 'the checksums are stored in its completion marker'},
)


@PATCH.wraps('swift.utils.io_utils:update_last_checkpoint_symlink')
def start_checksums(original: Original[T], checkpoint_dir: str) -> T:
    """Start computing a checkpoint's checksums when upstream points the `last-checkpoint` link at it.

    Upstream does so when the save is complete, also in an async save.
    """
    link = original(checkpoint_dir)
    if completion.marker(Path(checkpoint_dir)):
        checksums.start(Path(checkpoint_dir))
    return link


@PATCH.acts(events.SAVE.during)
def postpone_checksums_during_save(call: events.TrainerCall) -> Iterator[None]:
    """Delay the checksums until `save_checkpoint` returns, so that they do not compete with it for the disk.

    The save still deletes old checkpoints after it has moved the `last-checkpoint` link.
    """
    with checksums.postponed():
        yield


@PATCH.acts(events.CALLBACK.during)
def lock_markers_during_callbacks(call: events.TrainerCall) -> Iterator[None]:
    """Keep the checksum threads from writing a completion marker while a trainer callback runs.

    The callback may be deleting a checkpoint, and would fail if a file reappeared in it.
    """
    with completion.amend_lock:
        yield


@PATCH.acts(events.FINISH.after)
def wait_for_last_checksums(call: events.TrainerCall) -> None:
    if sigterm.received:
        # The scheduler will soon kill the job, so use only a tenth of the grace period.
        checksums.wait(settings.GRACE.get() / 10)
    else:
        checksums.wait(math.inf)


def _verify_automatic_resume(checkpoint: Path) -> str | None:
    if not PATCH.enabled():
        return None
    return checksums.find_damage(checkpoint, completion.format_to_resume_from(checkpoint))


resume.checks.append(_verify_automatic_resume)


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def verify_manual_resume(original: Original[None], self: Arguments) -> None:
    """Raise if the command resumes from a checkpoint whose files have changed."""
    if not self.finetune:
        for weights in resume.named_weights(self):
            damage = checksums.find_damage(weights.folder, weights.weight_format)
            if damage:
                raise SwiftGuardError(
                    f'Cannot resume from --{weights.flag} {weights.folder}: {damage}. Resume from an earlier '
                    'checkpoint, or let SWIFT_GUARD_RESUME=auto find one. If you changed the weights on purpose, '
                    f"delete the checkpoint's {completion.FILE_NAME}."
                )
    original(self)
