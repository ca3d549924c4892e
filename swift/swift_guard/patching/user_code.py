"""Tell whether a user's own code is on a path through upstream.

A patch that changes what passes between upstream's functions asks this about the whole path. If the answer is yes, that
code may rely on upstream's contract, so the patch keeps the contract or steps aside.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType

from swift_guard.patching.locating import package_folder
from swift_guard.upstream import TRAINER, Model, torch

# The trainer's methods that a micro-batch passes through, from the data iterator to the logged metrics.
STEP_PATH = (
    '_replace_data_iterator',
    'forward_step',
    'get_batch',
    '_prepare_batch',
    'null_ref_context',
    'loss_func',
    'get_logps',
    '_all_reduce_metric',
)
# The functions on that path, by their names in the base trainer's module.
_STEP_FUNCTIONS = ('prepare_batch', 'get_forward_backward_func')
# The trainer's methods that build a data loader.
LOADER_PATH = ('_get_data_collator', 'data_collator', '_prepare_dataloader', '_create_dataloader')
# The trainer's methods that create the data iterators, or that hold them and so can wrap them or take a batch.
ITERATOR_PATH = ('cyclic_iter', '_prepare_data_iterator', 'setup_training', 'run_train_step')

_KNOWN_PACKAGES = (
    'swift',
    'swift_guard',
    'mcore_bridge',
    'megatron.core',
    'mindspeed',
    'transformers',
    'huggingface_hub',
    'tokenizers',
    'torch',
    'transformer_engine',
    'peft',
    'trl',
)
_MAX_WRAPPERS = 64


def files_of(value: object, depth: int = 0) -> Iterator[str]:
    """Yield the files in which a callable, and all that it wraps, were written. A wrapper can copy only a name."""
    inner: list[object] = []
    if isinstance(value, FunctionType):
        yield value.__code__.co_filename
        inner = [getattr(value, '__wrapped__', None), *_functions_enclosed_by_ours(value)]
    elif isinstance(value, (MethodType, staticmethod, classmethod)):
        inner = [value.__func__]
    elif isinstance(value, (functools.partial, functools.partialmethod, functools.cached_property)):
        inner = [value.func]
    elif isinstance(value, property):
        inner = [value.fget]
    elif callable(value) and not isinstance(value, type):
        call = vars(type(value)).get('__call__')
        inner = [call] if isinstance(call, FunctionType) else []
    if depth < _MAX_WRAPPERS:
        for each in inner:
            yield from files_of(each, depth + 1)


def _functions_enclosed_by_ours(function: FunctionType) -> list[object]:
    """Several patches replace a trainer's method with a closure for one step, which must not hide what it calls."""
    if hasattr(function, '__wrapped__') or not function.__globals__.get('__name__', '').startswith('swift_guard.'):
        return []
    enclosed = (cell.cell_contents for cell in function.__closure__ or ())
    return [each for each in enclosed if isinstance(each, (FunctionType, MethodType, functools.partial))]


@functools.cache
def is_known(file: str) -> bool:
    """Whether this file belongs to upstream, to us or to Python."""
    if os.path.isabs(file):
        file = os.path.realpath(file)
    folders = filter(None, map(package_folder, _KNOWN_PACKAGES))
    if file.startswith(tuple(f'{folder.resolve()}{os.sep}' for folder in folders)):
        return True
    standard = file.startswith(os.path.realpath(sysconfig.get_path('stdlib'))) and '-packages' not in file
    return standard or file.startswith('<frozen ')


def _first_unknown(callables: Iterable[object]) -> str | None:
    return next((file for each in callables for file in files_of(each) if not is_known(file)), None)


def _namespaces(holder: object) -> list[Mapping[str, object]]:
    """Return the instance's and every class's, because upstream's subclass may call a base method that was replaced."""
    return [getattr(holder, '__dict__', {}), *map(vars, type(holder).__mro__)]


def in_methods(holder: object, names: Iterable[str]) -> str | None:
    """Return the file of a user's code that defines or wraps one of these methods."""
    namespaces = _namespaces(holder)
    return _first_unknown(namespace.get(name) for name in names for namespace in namespaces)


def in_step(trainer: object, also: Iterable[str] = ()) -> str | None:
    """Return the file of a user's code that a micro-batch passes through, or that is in one of the methods `also`."""
    functions = vars(sys.modules[TRAINER.partition(':')[0]])
    return in_methods(trainer, (*STEP_PATH, *also)) or _first_unknown(map(functions.get, _STEP_FUNCTIONS))


def in_callbacks(names: Iterable[str], mentioning: str | None = None) -> str | None:
    """Return the file of a user's code in one of the callbacks with these names. A callback holds the whole trainer.

    With `mentioning`, only code that uses an attribute of that name counts.
    """
    from swift.megatron.callbacks import megatron_callbacks_map

    for name in names:
        callback = megatron_callbacks_map.get(name)
        classes = getattr(callback, '__mro__', ())
        parts = [callback, *(value for kind in classes for value in vars(kind).values())]
        if mentioning:
            parts = [part for part in parts if isinstance(part, FunctionType) and mentioning in part.__code__.co_names]
        if file := _first_unknown(parts):
            return file
    return None


def in_hooks(module: Model) -> str | None:
    """Return the file of a user's hook that sees this torch module's inputs, outputs or gradients."""
    of_all_modules = vars(sys.modules[torch.nn.Module.__module__])
    hooks = []
    for kind in ('_forward_pre_hooks', '_forward_hooks', '_backward_pre_hooks', '_backward_hooks'):
        hooks += [*getattr(module, kind).values(), *of_all_modules.get(f'_global{kind}', {}).values()]
    return _first_unknown(hooks)
