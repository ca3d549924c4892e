"""A plugin that wraps methods of upstream's trainers, changes nothing, and records its calls."""

import inspect
from collections import Counter, defaultdict
from functools import partial
from importlib import import_module

# Job -> the trainer's module and class.
TRAINERS = {
    'sft': ('trainer', 'MegatronTrainer'),
    'lora': ('trainer', 'MegatronTrainer'),
    'dpo': ('dpo_trainer', 'MegatronDPOTrainer'),
    'kto': ('kto_trainer', 'MegatronKTOTrainer'),
    'rm': ('reward_trainer', 'MegatronRewardTrainer'),
    'embedding': ('embedding_trainer', 'MegatronEmbeddingTrainer'),
    'reranker': ('reranker_trainer', 'MegatronRerankerTrainer'),
}
_MAX_DEPTH = 3


def trainer_class(job):
    module, name = TRAINERS[job]
    return getattr(import_module(f'swift.megatron.trainers.{module}'), name)


def methods_of(job):
    """Map each method of the job's trainer to the name of the class that defines it."""
    owners = {}
    for kind in reversed(trainer_class(job).__mro__):
        if kind.__module__.startswith('swift.'):
            methods = (name for name, value in vars(kind).items() if inspect.isfunction(value) or _is_static(value))
            owners.update(dict.fromkeys(methods, kind.__name__))
    return owners


def _is_static(value):
    return isinstance(value, staticmethod)


def shape_of(value, depth=0):
    """Describe an argument or a result by its structure: types, keys and tensor shapes, but no values."""
    import torch

    if torch.is_tensor(value):
        return f'tensor{tuple(value.shape)}'
    if depth < _MAX_DEPTH and isinstance(value, dict):
        return '{' + ', '.join(sorted(f'{key}: {shape_of(item, depth + 1)}' for key, item in value.items())) + '}'
    if depth < _MAX_DEPTH and type(value) in (list, tuple):
        return '[' + ', '.join(shape_of(item, depth + 1) for item in value) + ']'
    if inspect.isroutine(value) or isinstance(value, partial):
        return 'function'
    # A plugin cannot tell our subclass of one of upstream's classes from that class.
    foreign = [kind for kind in value.__class__.__mro__[:-1] if not kind.__module__.startswith('swift_guard')]
    return (foreign or [value.__class__])[0].__name__


def _recording(name, function, calls, is_static):
    def pass_through(*args, **kwargs):
        arguments = shape_of([*args[0 if is_static else 1 :], kwargs], depth=-1)
        result = function(*args, **kwargs)
        calls[name][f'{arguments} -> {shape_of(result)}'] += 1
        return result

    return staticmethod(pass_through) if is_static else pass_through


def install(job, names, way):
    """Wrap these methods by `subclass` or by `assignment`. The rank's result is each method's calls, by their shape."""
    from swift.megatron.pipelines.train.rlhf import MegatronRLHF
    from swift.megatron.pipelines.train.sft import MegatronSft

    kind = trainer_class(job)
    calls = defaultdict(Counter)
    wrappers = {}
    for name in names:
        wrappers[name] = _recording(name, getattr(kind, name), calls, _is_static(inspect.getattr_static(kind, name)))
    if way == 'assignment':
        for name, wrapper in wrappers.items():
            setattr(next(owner for owner in kind.__mro__ if name in vars(owner)), name, wrapper)
    else:
        subclass = type(kind.__name__, (kind,), wrappers)
        for pipeline in (MegatronSft, MegatronRLHF):
            pipeline.prepare_trainer = lambda self: subclass(self.args, self.template)
    return lambda: {name: calls[name] for name in names}
