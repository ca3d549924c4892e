"""Whether a template runs only upstream's code. No sample of rows can show that other code always gives the same."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FunctionType, MethodType

from swift_guard.patching.locating import package_folder
from swift_guard.upstream import Template

_PACKAGES = ('swift', 'swift_guard', 'mcore_bridge', 'transformers', 'huggingface_hub', 'tokenizers', 'torch', 'trl')


def _files(value: object) -> Iterator[str]:
    """Where a function and all that it wraps were written. A wrapper can copy a name, and not its code."""
    if isinstance(value, FunctionType):
        yield value.__code__.co_filename
        yield from _files(getattr(value, '__wrapped__', None))
    elif isinstance(value, (MethodType, staticmethod, classmethod)):
        yield from _files(value.__func__)
    elif isinstance(value, (functools.partial, functools.partialmethod, functools.cached_property)):
        yield from _files(value.func)
    elif isinstance(value, property):
        yield from _files(value.fget)
    elif callable(value) and not isinstance(value, type):
        call = vars(type(value)).get('__call__')
        yield from _files(call) if isinstance(call, FunctionType) else ()


def _files_of_methods(holder: object) -> set[str]:
    kinds = [vars(kind) for kind in type(holder).__mro__]
    own = [value for name, value in getattr(holder, '__dict__', {}).items() if any(name in kind for kind in kinds)]
    values = (*own, *(value for kind in kinds for value in kind.values()))
    return {file for value in values for file in _files(value)} - {'<string>'}  # which dataclasses generate


@functools.cache
def _is_shipped(file: str) -> bool:
    file = os.path.realpath(file) if os.path.isabs(file) else file
    if file.startswith(tuple(f'{folder.resolve()}{os.sep}' for name in _PACKAGES if (folder := package_folder(name)))):
        return True
    standard = file.startswith(os.path.realpath(sysconfig.get_path('stdlib'))) and '-packages' not in file
    return standard or file.startswith('<frozen ')


def replaced_in(holder: object, *methods: str) -> str | None:
    """The file of other code that overrides or wraps one of these methods, if there is one."""
    files = (file for name in methods for file in _files(getattr(holder, name)))
    return next((file for file in files if not _is_shipped(file)), None)


def foreign_file(template: Template, plugins: list[str]) -> str | None:
    """A file of other code that encoding runs, if there is one."""
    parts = [template, template.loss_scale, *([template.agent_template] if template._agent_template else [])]
    if foreign := sorted(file for part in parts for file in _files_of_methods(part) if not _is_shipped(file)):
        return foreign[0]
    # Tokenizers and helpers come from many libraries, so among them only the user's own code is looked for.
    modules = {
        sys.modules[kind.__module__] for part in parts for kind in type(part).__mro__ if kind.__module__ in sys.modules
    }
    helpers = {file for module in modules for value in list(vars(module).values()) for file in _files(value)}
    helpers |= _files_of_methods(template.tokenizer) | _files_of_methods(template.template_meta)
    script = getattr(sys.modules['__main__'], '__file__', None)
    own = {os.path.realpath(os.path.expanduser(file)) for file in (*plugins, script) if file and not _is_shipped(file)}
    return next((file for file in sorted(helpers) if os.path.realpath(file) in own), None)
