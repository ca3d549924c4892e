"""gc-freeze: keep Python's garbage collector from scanning long-lived objects during training.

Upstream: `BaseMegatronTrainer.train` runs with Python's automatic garbage collection, unless `--manual_gc true` is set.

Problem: a full collection scans every object of all imported libraries. Each rank does so in a different step, and all
other ranks wait for it. The user sees occasional slow steps.

Fix: call `gc.freeze()` after the first step, so that later collections scan only newer objects. Undo that when training
ends.
"""

import gc
from collections.abc import Iterator

from swift_guard.common import run_state
from swift_guard.patching import Patch, events
from swift_guard.upstream import ROLLOUT_METHODS

PATCH = Patch(
    group='speed',
    fault="From time to time, Python's garbage collector scans all objects of the imported libraries. Each rank does "
    'so in a different step, and all ranks wait for it.',
    retire_when='ms-swift excludes its long-lived objects from garbage collection.',
    contract={
        'gc.collect': 'Until training ends, the collector skips the objects that existed at the end of the first step.'
    },
)


@PATCH.observes(events.STEP.after)
def freeze_after_first_step(step: events.Step) -> None:
    """Freeze all objects once the first step has done its imports and compilation."""
    state = run_state.of(step.trainer)
    # Methods with rollouts later free engines and batches that exist by now, so those must stay collectable.
    if not state.gc_frozen and step.trainer.args.rlhf_type not in ROLLOUT_METHODS:
        state.gc_frozen = True
        gc.collect()
        gc.freeze()


@PATCH.observes(events.TRAIN.during)
def unfreeze_after_training(call: events.TrainerCall) -> Iterator[None]:
    """Unfreeze the objects, so that a program that goes on after training can free the model."""
    state = run_state.of(call.trainer)
    try:
        yield
    finally:
        if state.gc_frozen:
            state.gc_frozen = False
            gc.unfreeze()
