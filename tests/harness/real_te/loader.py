"""Imported at start-up: let the real Transformer Engine load where the CPU backend's stand-in would."""

import os
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from swift_guard.portable import stand_ins
from tests.harness import interpreted_triton
from tests.harness.rewriting import rewriting

HOOKS = stand_ins.HOOKS
HOOKS.providers[:] = [provider for provider in HOOKS.providers if provider[1] is not stand_ins.transformer_engine]
# Every flag keeps upstream's meaning and default, --gradient_accumulation_fusion too.
HOOKS.places[:] = [place for place in HOOKS.places if place.candidates[0].wrapper is not stand_ins.check_flags]
ATTENTION = 'transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention:DotProductAttention'
os.environ['NVTE_PROJECT_BUILDING'] = '1'  # its own switch for not loading the shared libraries
os.environ['NVTE_TORCH_COMPILE'] = '0'
os.environ['TRITON_INTERPRET'] = '1'  # Triton reads it on import, which torch may do at any time

_THE_CPU_IS_A_GPU = {
    r'\.is_cuda\b': '.is_cpu',
    r'torch\.cuda\.is_available\(\)': 'True',
    r'torch\.device\("cuda", torch\.cuda\.current_device\(\)\)': 'torch.device("cpu")',
    # The CPU adaptor adds a method `type` to Tensor, which would hide the builtin from Tensor's own annotations.
    r'get_type_hints\(cls, ': 'get_type_hints(cls, localns={"type": type}, ',
}
HOOKS.provides('transformer_engine.pytorch.*')(rewriting(_THE_CPU_IS_A_GPU))
_FSDP_ON_THE_CPU = {
    r'cuda:\{torch\.cuda\.current_device\(\)\}': 'cpu',
    'device_type="cuda"': 'device_type="cpu"',
    # FSDP frees a bucket in stream order, which does not hold back gloo's threads.
    'async_ops=async_param_gather': 'async_ops=False',
}
HOOKS.provides('megatron.core.distributed.fsdp.*')(rewriting(_FSDP_ON_THE_CPU))


@HOOKS.after_import('transformer_engine.common')
def supply_extension(common):
    """Make the CPU look like a Hopper GPU, and put the fake extension in place of the compiled one."""
    import torch

    from swift_guard.portable import cpu_torch

    cpu_torch.install()
    interpreted_triton.install()
    hopper = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    torch.cuda.get_device_properties = lambda device=None: hopper
    torch.cuda.is_current_stream_capturing = lambda: False
    sys.modules['transformer_engine_torch'] = import_module('tests.harness.real_te.extension')
    sys.modules['transformer_engine.pytorch.onnx_extensions'] = mock.MagicMock()  # needs onnx's native code
    common.load_framework_extension = lambda framework: None


@HOOKS.wraps(f'{ATTENTION}.forward')
def share_the_context_portably(original, self, *args, **kwargs):
    """Use the portable attention under context parallelism, which only TE's native half-precision kernels support."""
    if self.cp_group is None:
        return original(self, *args, **kwargs)
    from swift_guard.portable.kernels.attention import DotProductAttention

    options = {name: getattr(self, name) for name in ('attn_mask_type', 'qkv_format', 'window_size', 'cp_group')}
    return DotProductAttention(0, 0, softmax_scale=self.unfused_attention.softmax_scale, **options)(*args, **kwargs)


@HOOKS.wraps('megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer:gradient_reduce_preprocessing')
def scale_before_summing(original, grad_data, scaling_factor, ddp_config):
    """Scale the gradients in a step of their own, because gloo cannot scale and sum at once, as NCCL does."""
    with mock.patch.object(ddp_config, 'gradient_reduce_div_fusion', False):
        return original(grad_data, scaling_factor, ddp_config)
