"""Names in a flag's list that match nothing in the model. Upstream goes on without them."""

import re
from collections.abc import Callable, Collection

from swift_guard.upstream import Arguments, Model

Named = tuple[str, str]  # a flag, and one name in it


def _is_module(name: str, path: str) -> bool:
    return f'.{name}.' in f'.{path}'


_MATCHES: dict[str, Callable[[str, str], object]] = {
    'freeze_parameters': lambda name, path: path.startswith(name),
    'freeze_parameters_regex': re.search,
    'target_modules': _is_module,
    'modules_to_save': lambda name, path: f'{name}.' in path,
}


def unmatched(args: Arguments, changed: Collection[str], models: list[Model]) -> set[Named]:
    """On this pipeline stage. A tied head has no weight of its own, so modules count as well as parameters."""
    paths = [path for model in models for path, _ in model.named_parameters()]
    paths += [f'{path}.' for model in models for path, _ in model.named_modules()]
    flags = ['freeze_parameters', 'freeze_parameters_regex'] if args.tuner_type == 'full' else ['modules_to_save']
    flags += ['target_modules'] if args.tuner_type != 'full' and not args.target_regex else []
    named = ((flag, getattr(args, flag)) for flag in flags if flag in changed)
    listed = ((flag, name) for flag, names in named for name in ([names] if isinstance(names, str) else names))
    return {
        (flag, name)
        for flag, name in listed
        if not name.startswith('all-') and not any(_MATCHES[flag](name, path) for path in paths)
    }
