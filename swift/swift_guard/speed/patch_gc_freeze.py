import gc
from collections.abc import Iterator

from swift_guard.common import run_state
from swift_guard.patching import Patch, events
from swift_guard.upstream import ROLLOUT_METHODS

PATCH = Patch(
    group='speed',
    fault='Python now and then walks all the objects of its libraries for garbage. Each rank does so in another step, '
    'and all wait for it.',
    retire_when='ms-swift sets its lasting objects aside.',
    contract={'gc.collect': 'Until training ends, it does not collect the objects that existed after the first step.'},
)


@PATCH.observes(events.STEP.after)
def set_aside_what_lasts(step: events.Step) -> None:
    """Freeze after the first step, which imports and compiles. Rollouts free engines and batches that exist by then."""
    state = run_state.of(step.trainer)
    if not state.gc_frozen and step.trainer.args.rlhf_type not in ROLLOUT_METHODS:
        state.gc_frozen = True
        gc.collect()
        gc.freeze()


@PATCH.observes(events.TRAIN.during)
def let_the_model_be_collected(call: events.TrainerCall) -> Iterator[None]:
    state = run_state.of(call.trainer)
    try:
        yield
    finally:
        if state.gc_frozen:
            state.gc_frozen = False
            gc.unfreeze()
