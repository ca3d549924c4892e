"""Imported at start-up on a fake node: let the real Transformer Engine load where the CPU backend's stand-in would.

Its attention modules are used as they are. Its other layers are thin shells around native code, so the portable
kernels replace them.
"""

import os
import sys
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from swift_guard.portable import stand_ins, support

HOOKS = stand_ins.HOOKS
HOOKS.providers[:] = [provider for provider in HOOKS.providers if provider[1] is not stand_ins.transformer_engine]
del support._NEEDS_NATIVE_KERNELS['attention_backend']
ATTENTION = 'transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention:DotProductAttention'
os.environ['NVTE_PROJECT_BUILDING'] = '1'  # its own switch for not loading the shared libraries
os.environ['NVTE_TORCH_COMPILE'] = '0'


@HOOKS.after_import('transformer_engine.common')
def supply_extension(common):
    import torch

    from swift_guard.portable import cpu_torch

    cpu_torch.install()
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(major=9, minor=0)
    sys.modules['transformer_engine_torch'] = import_module('tests.harness.fake_hopper.native')
    sys.modules['transformer_engine.pytorch.onnx_extensions'] = mock.MagicMock()  # needs onnx's native code
    common.load_framework_extension = lambda framework: None


@HOOKS.after_import('transformer_engine.pytorch')
def replace_other_layers(pytorch):
    from swift_guard.portable.te_package import _MODULES

    for name in ('Linear', 'LayerNormLinear', 'GroupedLinear', 'LayerNorm', 'RMSNorm'):
        setattr(pytorch, name, _MODULES['.pytorch'][name])
    for module in ('.pytorch.optimizers', '.pytorch.permutation'):
        vars(import_module(f'transformer_engine{module}')).update(_MODULES[module])
    optimizers = sys.modules['transformer_engine.pytorch.optimizers']
    if hasattr(optimizers, 'multi_tensor_scale_tensor'):  # megatron-core 0.19 prefers it
        optimizers.multi_tensor_scale_tensor = optimizers.multi_tensor_scale


@contextmanager
def _claiming_cuda():
    with (
        mock.patch('torch.cuda.is_available', lambda: True),
        mock.patch('torch.cuda.is_current_stream_capturing', lambda: False),
        mock.patch('torch.Tensor.is_cuda', True),
    ):
        yield


@HOOKS.wraps(f'{ATTENTION}.__init__', f'{ATTENTION}.forward')
def on_a_gpu(original, *args, **kwargs):
    with _claiming_cuda():
        return original(*args, **kwargs)
