"""Explain an exception that came out of an attention kernel, in the forward or the backward pass."""

import re
import traceback
from types import FrameType

from swift_guard.attention import backends
from swift_guard.upstream import torch

# flash-attn's rotary, norm and loss kernels are not among them.
_KERNEL_MODULES = re.compile(
    r'(flash_attn(_3)?\.)?flash_attn_interface|flash_attn\.cute|transformer_engine\.pytorch\.cpp_extensions\.fused_attn'
)
_INPUTS = ('q', 'k', 'v', 'cu_seqlens_q', 'cu_seqlens', 'max_seqlen_q', 'max_seqlen')
_PLUMBING = ('torch.', 'flash_attn', 'swift_guard.')


def explain(error: BaseException) -> str | None:
    """None for any other exception. It reads shapes only, as the device may no longer answer."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    kernel = [frame for frame in frames if _KERNEL_MODULES.match(_module(frame))]
    if not kernel or isinstance(error, torch.OutOfMemoryError):
        return None
    inputs = {name: value for frame in kernel for name, value in frame.f_locals.items() if name in _INPUTS}
    shapes = ', '.join(
        f'{name} {list(value.shape)} {value.dtype}' if isinstance(value, torch.Tensor) else f'{name} {value}'
        for name in _INPUTS
        if (value := inputs.get(name)) is not None
    )
    culprit, remedy = _culprit_and_remedy(frames[: frames.index(kernel[0])], kernel)
    return (
        f'{culprit} failed with {type(error).__name__}: {error}\n'
        f'  Inputs: {shapes}\n'
        f'  Versions: {backends.stack()}\n'
        f'  The step is not retried, as device memory may be corrupt. {remedy} `swift-guard doctor` checks this node.'
    )


def _module(frame: FrameType) -> str:
    return frame.f_globals.get('__name__', '')


def _culprit_and_remedy(callers: list[FrameType], kernel: list[FrameType]) -> tuple[str, str]:
    caller = next((name for frame in reversed(callers) if not (name := _module(frame)).startswith(_PLUMBING)), '')
    backend = backends.last_used() or 'flash'
    passes = [frame for frame in (*callers, kernel[0]) if frame.f_code.co_name in ('forward', 'backward')]
    if passes and passes[-1].f_code.co_name == 'backward' and not caller.startswith('transformer_engine.'):
        # Autograd is the only caller then. A language model's attention is causal, and an encoder's is not.
        causal = getattr(passes[-1].f_locals.get('ctx'), 'causal', True)
        caller = 'transformer_engine.' if causal and backends.family(backend) == 'flash' else 'transformers.'
    if caller.startswith('transformer_engine.'):
        other = 'fused' if backend == 'flash_2' else 'flash_2'
        remedy = f'Restart with --attention_backend {other}, or {backends.remedy(backend)}.'
        return f'The {backend} attention kernel', remedy
    if caller.startswith(('transformers.', 'transformers_modules.')):
        remedy = 'Restart with --vit_attn_impl sdpa, or rebuild flash-attn for this torch.'
        return "The vision or audio tower's flash-attention kernel", remedy
    remedy = 'Check those inputs, or rebuild flash-attn for this torch.'
    return f'The flash-attention kernel that {caller} called', remedy
