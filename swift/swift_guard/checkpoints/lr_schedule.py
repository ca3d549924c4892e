"""Reapply the command's learning-rate schedule and optimizer settings after a checkpoint has overwritten them.

A value from the command wins only if the command names a flag that sets it. Otherwise the saved value stays, so that
leaving a flag out does not reset it to its default. Megatron's scheduler counts its "steps" in samples.
"""

from collections.abc import Container
from typing import NamedTuple

from swift_guard.upstream import Optimizer

_WEIGHT_DECAY_FLAGS = ('weight_decay', 'start_weight_decay', 'end_weight_decay', 'weight_decay_incr_style')
# ms-swift sets this field of the scheduler to train_iters * global_batch_size, so it shows the length of the run.
_RUN_LENGTH = 'wd_incr_steps'

# Each field of the scheduler -> the flags that set it.
_SCHEDULER_FIELDS = {
    'max_lr': ('lr',),
    'min_lr': ('min_lr',),
    'lr_warmup_steps': ('lr_warmup_iters', 'lr_warmup_fraction'),
    'lr_decay_style': ('lr_decay_style',),
    'lr_decay_steps': ('lr_decay_iters',),
    'start_wd': _WEIGHT_DECAY_FLAGS,
    'end_wd': _WEIGHT_DECAY_FLAGS,
    'wd_incr_style': _WEIGHT_DECAY_FLAGS,
    _RUN_LENGTH: (),
}

# Each field of an optimizer's parameter group -> the flags that set it.
_GROUP_FIELDS = {
    'max_lr': ('lr', 'vit_lr', 'aligner_lr', 'muon_lr'),
    'min_lr': ('vit_lr', 'aligner_lr', 'muon_lr', 'min_lr', 'muon_min_lr'),
    'betas': ('adam_beta1', 'adam_beta2'),
    'eps': ('adam_eps',),
    'momentum': ('sgd_momentum', 'muon_momentum'),
}


class Difference(NamedTuple):
    """The two values of a field on which the checkpoint and the command disagree."""

    saved: object
    commanded: object


class Outcome(NamedTuple):
    """What happened to each field on which the checkpoint and the command disagree, by the field's name."""

    replaced: dict[str, Difference]  # These fields now have the command's value.
    unchanged: dict[str, Difference]  # These fields of the scheduler still have the saved value.


class CommandSchedule:
    """A snapshot of the command's scheduler and optimizer settings. Create it before the checkpoint is loaded."""

    def __init__(self, scheduler: Optimizer, optimizer: Optimizer) -> None:
        self._scheduler = scheduler
        self._optimizer = optimizer
        self._scheduler_values = {name: getattr(scheduler, name) for name in _SCHEDULER_FIELDS}
        self._group_values = []
        for group in optimizer.param_groups:
            self._group_values.append({name: group[name] for name in _GROUP_FIELDS if name in group})

    def reapply(self, given_flags: Container[str], samples_trained: int) -> Outcome:
        """Put back the values of the flags in `given_flags`. Call this after the checkpoint is loaded."""
        outcome = Outcome(replaced={}, unchanged={})
        length_changed = getattr(self._scheduler, _RUN_LENGTH) != self._scheduler_values[_RUN_LENGTH]
        self._reapply_to_scheduler(given_flags, length_changed, outcome)
        self._reapply_to_groups(given_flags, outcome)

        if length_changed:
            # The global batch size may have changed too, so count the position in the schedule again.
            self._scheduler.num_steps = samples_trained
        self._scheduler.step(increment=0)  # This computes the current learning rate from the new values.

        outcome.replaced.pop(_RUN_LENGTH, None)  # This field's name would mean nothing to the user.
        return outcome

    def _reapply_to_scheduler(self, given_flags: Container[str], length_changed: bool, outcome: Outcome) -> None:
        """Update the scheduler's fields, and note each difference in `outcome`."""
        for name, flags in _SCHEDULER_FIELDS.items():
            saved = getattr(self._scheduler, name)
            commanded = self._scheduler_values[name]
            if saved == commanded:
                continue
            # By default, the learning rate decays over the length of the run.
            follows_new_length = length_changed and name in (_RUN_LENGTH, 'lr_decay_steps')
            if follows_new_length or any(flag in given_flags for flag in flags):
                setattr(self._scheduler, name, commanded)
                outcome.replaced[name] = Difference(saved, commanded)
            else:
                outcome.unchanged[name] = Difference(saved, commanded)

    def _reapply_to_groups(self, given_flags: Container[str], outcome: Outcome) -> None:
        """Update the fields of each parameter group, and note each replaced value in `outcome`."""
        for group, values in zip(self._optimizer.param_groups, self._group_values, strict=True):
            for name, commanded in values.items():
                saved = group.get(name, commanded)
                if isinstance(commanded, tuple):  # A checkpoint may hold Adam's betas as a list.
                    saved = tuple(saved)
                if saved != commanded and any(flag in given_flags for flag in _GROUP_FIELDS[name]):
                    group[name] = commanded
                    outcome.replaced.setdefault(name, Difference(saved, commanded))


def describe(differences: dict[str, Difference]) -> str:
    """Format each field's saved and commanded value for the log, as in `max_lr 0.01 -> 0.004; min_lr 0.0 -> 0.001`."""
    return '; '.join(f'{name} {saved} -> {commanded}' for name, (saved, commanded) in differences.items())
