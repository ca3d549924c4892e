"""Tell whether a user's own code, such as a plugin, replaces or wraps a function that upstream calls.

A patch that changes what passes between upstream's functions asks this about all of them. If the answer is yes,
that code may rely on upstream's contract, so the patch keeps that contract or leaves the job as it is.

Each `in_...` function returns the file of the user's code, so that a message can name it, or None if there is none.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType

from swift_guard.patching.locating import package_folder
from swift_guard.upstream import TRAINER, Model, Trainer, torch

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
# The trainer's other methods that run between two steps.
_BETWEEN_STEPS = ('call_event', 'on_log', 'evaluate', 'save_checkpoint')

# Code in these packages is not the user's.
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
_MAX_WRAPPERS = 64  # ends the search in a function that wraps itself
_HOOK_KINDS = ('_forward_pre_hooks', '_forward_hooks', '_backward_pre_hooks', '_backward_hooks')


def files_of(value: object, depth: int = 0) -> Iterator[str]:
    """Yield the files in which a callable, and everything that it wraps, were written.

    The files come from the code objects, because `functools.wraps` copies a function's name and module.
    """
    if isinstance(value, FunctionType):
        yield value.__code__.co_filename
    if depth < _MAX_WRAPPERS:
        for inner in _wrapped_by(value):
            yield from files_of(inner, depth + 1)


def _wrapped_by(value: object) -> list[object]:
    """Return the callables that this value passes its calls on to."""
    if isinstance(value, FunctionType):
        return [getattr(value, '__wrapped__', None), *_functions_enclosed_by_ours(value)]
    if isinstance(value, (MethodType, staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, (functools.partial, functools.partialmethod, functools.cached_property)):
        return [value.func]
    if isinstance(value, property):
        return [value.fget]
    if callable(value) and not isinstance(value, type):
        call_method = vars(type(value)).get('__call__')
        if isinstance(call_method, FunctionType):
            return [call_method]
    return []


def _functions_enclosed_by_ours(function: FunctionType) -> list[object]:
    """Return the functions that one of swift-guard's own closures calls.

    Several patches replace a trainer's method with a closure for one step. That must not hide a user's method.
    """
    if hasattr(function, '__wrapped__') or not function.__globals__.get('__name__', '').startswith('swift_guard.'):
        return []
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    return [value for value in enclosed if isinstance(value, (FunctionType, MethodType, functools.partial))]


@functools.cache
def is_known(file: str) -> bool:
    """Return whether this file belongs to upstream, to swift-guard or to Python."""
    if os.path.isabs(file):
        file = os.path.realpath(file)
    for package in _KNOWN_PACKAGES:
        folder = package_folder(package)
        if folder and file.startswith(f'{folder.resolve()}{os.sep}'):
            return True
    if file.startswith('<frozen '):
        return True
    # site-packages can lie inside the standard library's folder.
    return file.startswith(os.path.realpath(sysconfig.get_path('stdlib'))) and '-packages' not in file


def _first_unknown(callables: Iterable[object]) -> str | None:
    """Return the first file of user code that defines or wraps one of these callables, or None."""
    for value in callables:
        for file in files_of(value):
            if not is_known(file):
                return file
    return None


def _namespaces(holder: object) -> list[Mapping[str, object]]:
    """Return the attributes of an instance, and those of each of its classes.

    Overridden methods count too, because upstream's subclass may call a base method that a plugin has replaced.
    """
    return [getattr(holder, '__dict__', {}), *map(vars, type(holder).__mro__)]


def in_methods(holder: object, names: Iterable[str]) -> str | None:
    """Return the file of a user's code that defines or wraps one of these methods."""
    namespaces = _namespaces(holder)
    methods = []
    for name in names:
        methods += [namespace.get(name) for namespace in namespaces]
    return _first_unknown(methods)


def in_step(trainer: object, also: Iterable[str] = ()) -> str | None:
    """Return the file of a user's code that a micro-batch passes through, or that is in one of the methods `also`."""
    module_globals = vars(sys.modules[TRAINER.partition(':')[0]])
    functions = [module_globals.get(name) for name in _STEP_FUNCTIONS]
    return in_methods(trainer, (*STEP_PATH, *also)) or _first_unknown(functions)


def in_callbacks(names: Iterable[str], mentioning: str | None = None) -> str | None:
    """Return the file of a user's code in one of the callbacks with these names.

    A callback holds the trainer, so it can reach anything. With `mentioning`, only code that uses an attribute of that
    name counts.
    """
    from swift.megatron.callbacks import megatron_callbacks_map

    for name in names:
        callback = megatron_callbacks_map.get(name)
        parts = [callback]
        for cls in getattr(callback, '__mro__', ()):
            parts += vars(cls).values()
        if mentioning:
            parts = [part for part in parts if isinstance(part, FunctionType) and mentioning in part.__code__.co_names]
        file = _first_unknown(parts)
        if file:
            return file
    return None


def between_steps(trainer: Trainer) -> str | None:
    """Return the file of a user's code that runs between steps. Such code can change anything in the trainer."""
    return in_callbacks(trainer.args.callbacks) or in_methods(trainer, _BETWEEN_STEPS)


def in_hooks(module: Model) -> str | None:
    """Return the file of a user's hook that sees this torch module's inputs, outputs or gradients."""
    torch_globals = vars(sys.modules[torch.nn.Module.__module__])
    hooks = []
    for kind in _HOOK_KINDS:
        hooks += getattr(module, kind).values()
        hooks += torch_globals.get(f'_global{kind}', {}).values()  # those that are registered for all modules
    return _first_unknown(hooks)
