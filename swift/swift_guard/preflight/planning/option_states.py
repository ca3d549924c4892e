"""Tell which speed options act in a job as it is set, and which would act under SWIFT_GUARD_FAST=1."""

from types import SimpleNamespace
from typing import Any, NamedTuple

from swift_guard import settings
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.lengths import Lengths
from swift_guard.preflight.planning.memory import MemoryOptions
from swift_guard.preflight.planning.obstacles import SPEED_OPTIONS


class State(NamedTuple):
    """One speed option in one job. The field names are keys of the JSON report."""

    on: bool  # whether the option acts with the job's own settings
    with_fast: bool  # whether it acts if SWIFT_GUARD_FAST=1 is added to those settings
    obstacle: str | None  # why it cannot act, even if its own variable turns it on


States = dict[settings.Setting[Any], State]


def find(stages: list[Stage], data: Lengths | None) -> States:
    """Return the state of each speed option."""
    obstacles: dict[str, str] = {}
    for stage in stages:
        obstacles.update(stage.speed_obstacles)

    states = {}
    for option in SPEED_OPTIONS:
        obstacle = obstacles.get(option.name)
        if obstacle:
            with_fast = False
        elif option.is_set():  # an option's own variable overrides SWIFT_GUARD_FAST
            with_fast = bool(option.get())
        else:
            with_fast = not _is_left_off_by_fast(option, stages[0].args, data)
        states[option] = State(on=with_fast and bool(option.get()), with_fast=with_fast, obstacle=obstacle)
    return states


def _is_left_off_by_fast(option: settings.Setting[Any], args: SimpleNamespace, data: Lengths | None) -> bool:
    """Return whether SWIFT_GUARD_FAST=1 leaves this option off, because it could slow the job down or stop it."""
    if option is settings.LEAN_HEAD:
        return str(args.loss_scale).partition('+')[0] == 'all'  # every token is supervised

    # A job that encodes lazily is usually one with media. If its data was not read, the memory estimate must allow for
    # the reference model.
    has_media = data.media if data else args.lazy_tokenize
    if option is settings.BALANCE:
        return bool(has_media and args.lazy_tokenize)
    if option is settings.PRECOMPUTE_REFERENCE:
        ends_within_epoch = data is not None and args.train_iters < data.rows // args.global_batch_size
        return bool(has_media or (args.lazy_tokenize and ends_within_epoch))
    return False


def keep_bytes() -> int:
    """Return the size in SWIFT_GUARD_KEEP_ACTIVATIONS, or 0 if the variable gives no size."""
    value = settings.KEEP_ACTIVATIONS.get()
    if value in ('', 'auto'):
        return 0
    return settings.size_bytes(value)


def memory_options(states: States) -> MemoryOptions:
    """Return the options that change this job's memory."""
    return MemoryOptions(states[settings.LEAN_HEAD].on, states[settings.PRECOMPUTE_REFERENCE].on, keep_bytes())


def warnings(states: States) -> list[str]:
    """Warn of each option that cannot act although its own variable turns it on.

    SWIFT_GUARD_FAST=1 asks only for the options that apply, so it gives no warning.
    """
    return [
        f'{option.name} has no effect: {state.obstacle}.'
        for option, state in states.items()
        if state.obstacle and option.is_changed()
    ]
