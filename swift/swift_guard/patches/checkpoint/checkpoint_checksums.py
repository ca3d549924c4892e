import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_guard import settings
from swift_guard.checkpoint import checksums, completion, resume
from swift_guard.errors import SwiftGuardError
from swift_guard.patching import Patch
from swift_guard.supervise import rank_monitor

PATCH = Patch(
    'checkpoint-checksums',
    fault='A checkpoint that was damaged on its disk is resumed in silence, or crashes every restart. This fix needs '
    '`whole-checkpoints`.',
    retire_when='Megatron checks what it loads.',
)
resume.checks.append(
    lambda folder: checksums.damage(folder, completion.saved_form(folder)) if PATCH.enabled() else None
)


@PATCH.wraps('swift.utils.io_utils:update_last_checkpoint_symlink')
def compute_afterwards(original: Callable[..., Any], checkpoint_dir: str) -> Any:
    link = original(checkpoint_dir)
    if completion.marker(Path(checkpoint_dir)):
        checksums.start(Path(checkpoint_dir))
    return link


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer.save_checkpoint')
def leave_the_disk_to_the_save(original: Callable[..., None], self: Any) -> None:
    """Upstream deletes old checkpoints after it has moved its link."""
    with checksums.held_back():
        original(self)


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer.call_event')
def keep_out_of_a_callbacks_way(original: Callable[..., None], self: Any, event: str, **kwargs: Any) -> None:
    """It may be deleting the checkpoint, and would fail on a file that comes back."""
    with completion.left_alone:
        original(self, event, **kwargs)


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer.finalize_training')
def finish_the_last(original: Callable[..., None], self: Any) -> None:
    original(self)
    checksums.wait(settings.GRACE.get() / 10 if rank_monitor.terminated else math.inf)


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def check_a_resume_by_hand(original: Callable[..., None], self: Any) -> None:
    for flag, folder, form in () if self.finetune else resume.named_weights(self):
        if damage := checksums.damage(folder, form):
            raise SwiftGuardError(
                f'Cannot resume from --{flag} {folder}: {damage}. Name the checkpoint before it, or let '
                f'SWIFT_GUARD_RESUME=auto find one. If you changed it on purpose, delete its {completion.FILE_NAME}.'
            )
    original(self)
