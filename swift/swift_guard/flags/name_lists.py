"""Find the names in --target_modules and similar flags that match nothing in the model.

Upstream does not report such a name. The job then trains other weights than the user meant.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from swift_guard.upstream import Arguments, Model


class ListedName(NamedTuple):
    """One of the names that a flag lists, as `q_proj` in `--target_modules q_proj v_proj`."""

    flag: str
    name: str


# A flag -> a function that says whether one of its names matches the path of a parameter or a module.
_MATCHERS: dict[str, Callable[[str, str], object]] = {
    'freeze_parameters': lambda name, path: path.startswith(name),
    'freeze_parameters_regex': re.search,
    'target_modules': lambda name, path: f'.{name}.' in f'.{path}',
    'modules_to_save': lambda name, path: f'{name}.' in path,
}


def _paths_in(models: list[Model]) -> list[str]:
    """Return the path of every parameter, and the path of every module with a dot at its end.

    The modules are needed because an output layer that is tied to the embedding has no parameter of its own.
    """
    paths: list[str] = []
    for model in models:
        paths += [path for path, _ in model.named_parameters()]
        paths += [f'{path}.' for path, _ in model.named_modules()]
    return paths


def _flags_in_use(args: Arguments) -> list[str]:
    """Return those flags of `_MATCHERS` that upstream uses in this job."""
    if args.tuner_type == 'full':
        return ['freeze_parameters', 'freeze_parameters_regex']
    if args.target_regex:  # it replaces --target_modules
        return ['modules_to_save']
    return ['modules_to_save', 'target_modules']


def find_unmatched(args: Arguments, changed: Collection[str], models: list[Model]) -> set[ListedName]:
    """Return the names that match nothing on this pipeline stage. Only the flags in `changed` are checked."""
    paths = _paths_in(models)
    unmatched = set()
    for flag in _flags_in_use(args):
        if flag not in changed:
            continue
        value = getattr(args, flag)
        names = [value] if isinstance(value, str) else value
        matches = _MATCHERS[flag]
        for name in names:
            if name.startswith('all-'):  # upstream expands keywords such as all-linear itself
                continue
            if not any(matches(name, path) for path in paths):
                unmatched.add(ListedName(flag, name))
    return unmatched
