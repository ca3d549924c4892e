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
    fault='A checkpoint that was damaged on its disk is resumed in silence, or crashes every restart.',
    retire_when='Megatron checks what it loads.',
    contract={'finalize_training': 'The function returns only when the last checksums are written.'},
    stops_job='The job would resume from a checkpoint whose files have changed.',
    helped_by={'preemption': 'after SIGTERM, the wait for the last checksums is cut short'},
    requires={'whole-checkpoints': 'the checksums go into its mark'},
)
resume.checks.append(lambda path: checksums.damage(path, completion.saved_form(path)) if PATCH.enabled() else None)


@PATCH.wraps('swift.utils.io_utils:update_last_checkpoint_symlink')
def compute_afterwards(original: Original[T], checkpoint_dir: str) -> T:
    link = original(checkpoint_dir)
    if completion.marker(Path(checkpoint_dir)):
        checksums.start(Path(checkpoint_dir))
    return link


@PATCH.acts(events.SAVE.during)
def leave_the_disk_to_the_save(call: events.TrainerCall) -> Iterator[None]:
    """Upstream deletes old checkpoints after it has moved its link."""
    with checksums.held_back():
        yield


@PATCH.acts(events.CALLBACK.during)
def keep_out_of_a_callbacks_way(call: events.TrainerCall) -> Iterator[None]:
    """A callback may be deleting the checkpoint, and would fail on a file that comes back."""
    with completion.left_alone:
        yield


@PATCH.acts(events.FINISH.after)
def finish_the_last(call: events.TrainerCall) -> None:
    checksums.wait(settings.GRACE.get() / 10 if sigterm.received else math.inf)


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def check_a_resume_by_hand(original: Original[None], self: Arguments) -> None:
    for flag, folder, form in () if self.finetune else resume.named_weights(self):
        if damage := checksums.damage(folder, form):
            raise SwiftGuardError(
                f'Cannot resume from --{flag} {folder}: {damage}. Name the checkpoint before it, or let '
                f'SWIFT_GUARD_RESUME=auto find one. If you changed it on purpose, delete its {completion.FILE_NAME}.'
            )
    original(self)
