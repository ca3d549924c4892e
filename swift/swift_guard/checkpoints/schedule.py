"""Loading an optimizer brings back the rates that it was saved with. Those that the command names must win."""

from collections.abc import Container

from swift_guard.upstream import Json, Optimizer

_RATES, _FLOORS = ('lr', 'vit_lr', 'aligner_lr', 'muon_lr'), ('min_lr', 'muon_min_lr')
_DECAY = ('weight_decay', 'start_weight_decay', 'end_weight_decay', 'weight_decay_incr_style')
_LENGTH = 'wd_incr_steps'  # which is the whole run, in rows
# A field of the scheduler or of a parameter group -> the flags that set it.
_OF_THE_SCHEDULER = {
    'max_lr': ('lr',),
    'min_lr': ('min_lr',),
    'lr_warmup_steps': ('lr_warmup_iters', 'lr_warmup_fraction'),
    'lr_decay_style': ('lr_decay_style',),
    'lr_decay_steps': ('lr_decay_iters',),
    **dict.fromkeys(('start_wd', 'end_wd', 'wd_incr_style'), _DECAY),
    _LENGTH: (),
}
_OF_A_GROUP = {
    'max_lr': _RATES,
    'min_lr': (*_RATES[1:], *_FLOORS),
    'betas': ('adam_beta1', 'adam_beta2'),
    'eps': ('adam_eps',),
    'momentum': ('sgd_momentum', 'muon_momentum'),
}


class Commanded:
    """Made before the checkpoint is loaded."""

    def __init__(self, scheduler: Optimizer, optimizer: Optimizer) -> None:
        self._scheduler, self._optimizer = scheduler, optimizer
        self._fields = {name: getattr(scheduler, name) for name in _OF_THE_SCHEDULER}
        self._groups = [
            {name: group[name] for name in _OF_A_GROUP if name in group} for group in optimizer.param_groups
        ]

    def restore(self, given: Container[str], rows_trained: int) -> tuple[Json, Json]:
        """What the command has changed, and what stays as saved though it differs: name -> (saved, wanted)."""
        changed: Json = {}
        kept: Json = {}
        scheduler = self._scheduler
        other_length = getattr(scheduler, _LENGTH) != self._fields[_LENGTH]
        for name, flags in _OF_THE_SCHEDULER.items():
            if (saved := getattr(scheduler, name)) != (wanted := self._fields[name]):
                wins = any(flag in given for flag in flags) or (other_length and name in (_LENGTH, 'lr_decay_steps'))
                (changed if wins else kept)[name] = saved, wanted
                setattr(scheduler, name, wanted if wins else saved)
        for group, commanded in zip(self._optimizer.param_groups, self._groups, strict=True):
            for name, wanted in commanded.items():
                saved = type(wanted)(group[name]) if isinstance(wanted, tuple) else group.get(name, wanted)
                if saved != wanted and any(flag in given for flag in _OF_A_GROUP[name]):
                    changed.setdefault(name, (saved, wanted))
                    group[name] = wanted
        if other_length:  # the batch may be another too
            scheduler.num_steps = rows_trained
        scheduler.step(increment=0)
        changed.pop(_LENGTH, None)
        return changed, kept


def describe(differences: Json) -> str:
    return '; '.join(f'{name} {saved} -> {wanted}' for name, (saved, wanted) in differences.items())
