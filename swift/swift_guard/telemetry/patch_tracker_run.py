"""tracker-run: with SWIFT_GUARD_RESUME=auto, a resumed job continues its W&B or SwanLab run.

Upstream: `WandbCallback.setup` and `SwanlabCallback.setup` call the library's `init` on the last rank, without an id.

Problem: every launch becomes a run of its own, so the curves of one job are split over as many runs as it had restarts.
No run says which of swift-guard's fixes and settings it was trained with.

Fix: while `setup` runs, the library's `init` also gets the id that the previous launch stored, and a config entry that
describes swift-guard (see tracker_run.py).
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.common import run_state
from swift_guard.patching import Patch, swapped
from swift_guard.telemetry import tracker_run
from swift_guard.upstream import Json, Original

_WANDB_CALLBACK = 'swift.megatron.callbacks.wandb:WandbCallback'
_SWANLAB_CALLBACK = 'swift.megatron.callbacks.swanlab:SwanlabCallback'

# SWIFT_GUARD_RESUME is not declared as `setting`. That would turn this patch on in every profile, and would warn that
# the variable has no effect whenever this patch is off.
PATCH = Patch(
    group='supervision',
    fault='With `SWIFT_GUARD_RESUME=auto`, each launch of a job appears as a separate run in W&B or SwanLab.',
    retire_when='ms-swift continues its W&B or SwanLab run when it resumes.',
    contract={'WandbCallback.on_log': 'After an automatic resume, steps that the run holds are not sent again.'},
    requires={'auto-resume': 'it makes each launch use the same run folder'},
    swaps={'wandb': 'init?', 'swanlab': 'init?'},
    needs={'swift.megatron.callbacks.base:MegatronCallback': 'trainer args state'},
)


@PATCH.wraps(f'{_WANDB_CALLBACK}.setup')
def continue_wandb_run(original: Original[None], self: Any) -> None:
    _set_up(tracker_run.WANDB, original, self)


@PATCH.wraps(f'{_SWANLAB_CALLBACK}.setup')
def continue_swanlab_run(original: Original[None], self: Any) -> None:
    _set_up(tracker_run.SWANLAB, original, self)


def _set_up(tracker: tracker_run.Tracker, setup: Original[None], callback: Any) -> None:
    """Run upstream's `setup`, with our `init` on the rank that logs."""
    if settings.RESUME.get() != 'auto' or not identity.is_last_rank():
        return setup(callback)

    library = import_module(tracker.name)
    launch = tracker_run.Launch(tracker, library, Path(callback.args.output_dir), callback.state.iteration)
    with swapped(library, init=launch.init):
        setup(callback)
    if tracker is tracker_run.WANDB:
        run_state.of(callback.trainer).first_step_for_wandb = launch.first_new_step


@PATCH.wraps(f'{_WANDB_CALLBACK}.on_log')
def skip_steps_that_wandb_holds(original: Original[None], self: Any, logs: Json) -> None:
    """Leave out the steps that are repeated after a resume. W&B would drop each of them with a warning."""
    if self.state.iteration >= run_state.peek(self.trainer).first_step_for_wandb:
        original(self, logs)
