"""Explain an exception that an attention kernel has raised, in the forward or the backward pass.

Everything is read from the traceback's frames. Tensors are asked only for their shape and dtype, because the device may
no longer respond after a kernel has failed.
"""

import re
import traceback
from types import FrameType
from typing import NamedTuple

from swift_guard.attention import backends
from swift_guard.upstream import torch

# The modules that launch attention kernels. flash-attn's rotary, norm and loss kernels are left out on purpose.
_KERNEL_MODULES = re.compile(
    r'(flash_attn(_3)?\.)?flash_attn_interface'  # FlashAttention-2 and FlashAttention-3
    r'|flash_attn\.cute'  # FlashAttention-4
    r'|transformer_engine\.pytorch\.cpp_extensions\.fused_attn'  # cuDNN
)
# The local variables of those modules' functions that the explanation shows, in this order.
_INPUT_NAMES = ('q', 'k', 'v', 'cu_seqlens_q', 'cu_seqlens', 'max_seqlen_q', 'max_seqlen')

# Modules with these prefixes only pass a call on, so they do not count as the kernel's caller.
_FORWARDING_MODULES = ('torch.', 'flash_attn', 'swift_guard.')
# The language model calls its kernels through Transformer Engine.
_TRANSFORMER_ENGINE = 'transformer_engine.'
# A vision or audio tower is Hugging Face code, from the library or from the model's repository.
_TRANSFORMERS = 'transformers.'
_REMOTE_CODE = 'transformers_modules.'


class _Diagnosis(NamedTuple):
    kernel: str  # which kernel failed, as the subject of a sentence
    remedy: str


def explain(error: BaseException) -> str | None:
    """Return which attention kernel raised the error, with its inputs, the versions and a remedy.

    Return None if the error did not come from an attention kernel, or if the device merely ran out of memory.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]  # outermost first
    kernel_frames = [frame for frame in frames if _KERNEL_MODULES.match(_module_name(frame))]
    if not kernel_frames or isinstance(error, torch.OutOfMemoryError):
        return None

    inputs = _describe_inputs(kernel_frames)
    kernel_entry = kernel_frames[0]
    calling_frames = frames[: frames.index(kernel_entry)]
    diagnosis = _diagnose(calling_frames, kernel_entry)
    return (
        f'{diagnosis.kernel} failed with {type(error).__name__}: {error}\n'
        f'  Inputs: {inputs}\n'
        f'  Versions: {backends.describe_versions()}\n'
        f'  The step is not retried, because device memory may be corrupt. {diagnosis.remedy} '
        'To check this node, run `swift-guard doctor`.'
    )


def _module_name(frame: FrameType) -> str:
    return frame.f_globals.get('__name__', '')


def _describe_inputs(kernel_frames: list[FrameType]) -> str:
    """Return the kernel's inputs as text, such as `q [512, 4, 128] torch.bfloat16, max_seqlen_q 309`."""
    local_variables = {}
    for frame in kernel_frames:
        local_variables.update(frame.f_locals)  # the innermost frame's value wins

    descriptions = []
    for name in _INPUT_NAMES:
        value = local_variables.get(name)
        if isinstance(value, torch.Tensor):
            descriptions.append(f'{name} {list(value.shape)} {value.dtype}')
        elif value is not None:
            descriptions.append(f'{name} {value}')
    return ', '.join(descriptions)


def _diagnose(calling_frames: list[FrameType], kernel_entry: FrameType) -> _Diagnosis:
    """Return which kernel has failed, and the remedy.

    The remedy depends on the caller: the language model and a vision or audio tower have different attention flags.
    """
    backend = backends.last_used() or 'flash'
    caller = _find_caller(calling_frames)
    backward_frame = _find_backward_frame([*calling_frames, kernel_entry])
    if backward_frame is not None and not caller.startswith(_TRANSFORMER_ENGINE):
        caller = _guess_forward_caller(backward_frame, backend)

    if caller.startswith(_TRANSFORMER_ENGINE):
        alternative = 'fused' if backend == 'flash_2' else 'flash_2'
        return _Diagnosis(
            kernel=f'The {backend} attention kernel',
            remedy=f'Restart with --attention_backend {alternative}, or {backends.remedy(backend)}.',
        )
    if caller.startswith((_TRANSFORMERS, _REMOTE_CODE)):
        return _Diagnosis(
            kernel="The vision or audio tower's flash-attention kernel",
            remedy='Restart with --vit_attn_impl sdpa, or rebuild flash-attn for the installed torch.',
        )
    return _Diagnosis(
        kernel=f'The flash-attention kernel that {caller} called',
        remedy='Check the inputs above, or rebuild flash-attn for the installed torch.',
    )


def _find_caller(calling_frames: list[FrameType]) -> str:
    """Return the name of the innermost module that did more than pass the call on, or '' if there is none."""
    for frame in reversed(calling_frames):
        name = _module_name(frame)
        if not name.startswith(_FORWARDING_MODULES):
            return name
    return ''


def _find_backward_frame(frames: list[FrameType]) -> FrameType | None:
    """Return the frame of the `backward` method that called the kernel, or None if a `forward` method called it."""
    # The innermost one decides, because activation recomputation runs `forward` within `backward`.
    for frame in reversed(frames):
        if frame.f_code.co_name == 'backward':
            return frame
        if frame.f_code.co_name == 'forward':
            return None
    return None


def _guess_forward_caller(backward_frame: FrameType, backend: str) -> str:
    """Return the package that most likely ran the forward pass of a kernel whose backward pass has failed.

    Autograd calls the backward kernel, so the traceback does not show the layer. But a language model's attention is
    causal, and the attention of a vision or audio encoder is not.
    """
    autograd_context = backward_frame.f_locals.get('ctx')
    is_causal = getattr(autograd_context, 'causal', True)
    if is_causal and backends.family(backend) == 'flash':
        return _TRANSFORMER_ENGINE
    return _TRANSFORMERS
