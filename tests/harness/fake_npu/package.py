"""`torch_npu` on the simulated device. Its `transfer_to_npu` is the real file, and what is native is faked."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType

import torch

from swift_guard.patching.importer import synthetic_spec
from tests.harness import release_folder
from tests.harness.fake_npu import hccl, kernels, runtime, tensors

REAL = release_folder('torch-npu==2.14.0') / 'torch_npu'
_REAL_MODULES = ('torch_npu.contrib.transfer_to_npu', 'torch_npu._init.patches.monkey_patches')
_NATIVE_PACKAGES = ('torch_npu', 'torchair', 'acl')


class _Missing(type):
    """The type of a name that is not simulated. It can be imported and subclassed, but not called."""

    def __getattr__(cls, name):
        return _missing(cls.__name__, name)

    def __call__(cls, *args, **kwargs):
        if cls.__name__.startswith('torchair'):  # its decorators register operators for a compiler that never runs
            return lambda function: function
        if _Missing not in map(type, cls.__bases__):
            raise NotImplementedError(f'{cls.__name__} is not simulated')
        return super().__call__(*args, **kwargs)


def _missing(owner, name):
    if name.startswith('__'):
        raise AttributeError(name)
    return _Missing(f'{owner}.{name}', (), {})


def _open_ended(module):
    module.__getattr__ = lambda name: _missing(module.__name__, name)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name in _REAL_MODULES:
            return PathFinder.find_spec(name, [str(REAL.joinpath(*name.split('.')[1:-1]))])
        if name.partition('.')[0] in _NATIVE_PACKAGES and name != 'torch_npu':
            return synthetic_spec(name, _fill_submodule, is_package=True)


def _fill_submodule(module):
    if module.__name__ != 'torch_npu.contrib':
        _open_ended(module)


def _complete_the_device_module(npu):
    """Add what torch_npu has beyond the `torch.npu` of runtime.py."""
    shared = [name for name in vars(npu) if not name.startswith('_')]
    nothing = lambda *args, **kwargs: None  # noqa: E731
    random = ModuleType('torch_npu.npu.random')
    random.__all__ = ['get_rng_state', 'set_rng_state', 'manual_seed']
    vars(random).update({name: getattr(npu, name) for name in random.__all__})
    amp = import_module('torch.cuda.amp')
    vars(npu).update(
        __all__=[*shared, 'default_stream', 'get_device_name'],
        __path__=[],
        random=random,
        amp=amp,
        default_generators=(torch.default_generator,) * runtime.DEVICES,
        default_stream=npu.current_stream,
        get_device_name=lambda device=None: 'Ascend910B3',
        _lazy_init=nothing,
        _lazy_call=lambda call, **options: call(),
    )
    _open_ended(npu)
    npu.mstx = type('mstx', (), {'range_start': nothing, 'range_end': nothing})


def fill(names):
    """Install the simulated device, and put the names of torch_npu into this dictionary."""
    sys.meta_path.insert(0, _Finder())
    runtime.install()
    torch.utils.generate_methods_for_privateuse1_backend(False, False, False, for_storage=True)
    tensors.install()
    hccl.install()
    _complete_the_device_module(torch.npu)
    sys.modules['torch_npu.npu'] = torch.npu
    names.update({name: getattr(kernels, name) for name in vars(kernels) if name.startswith('npu_')})
    names.update(
        npu=torch.npu, __version__='2.14.0', unsupported_dtype=[], __getattr__=lambda name: _missing('torch_npu', name)
    )
    import_module('torch_npu._C._distributed_c10d').ProcessGroupHCCL = hccl.ProcessGroupHCCL
    import_module('torch_npu.utils.collect_env').get_cann_version = lambda: '8.5.0'
    import_module('torch_npu.utils._dynamo').use_jit_script = False
    import_module('torch_npu._init.patches.patch_manager').PatchManager = type(
        'PatchManager', (), {'register_patch': lambda name: lambda function: function}
    )
