"""Explain an exception that came out of an attention kernel, in the forward or the backward pass."""

import traceback

from swift_guard.attention import backends

_KERNEL_MODULES = ('flash_attn', 'transformer_engine.pytorch.cpp_extensions.fused_attn')
_INPUTS = ('q', 'k', 'v', 'cu_seqlens_q', 'cu_seqlens', 'max_seqlen_q', 'max_seqlen')


def explain(error: BaseException) -> str | None:
    """None for any other exception. It reads shapes only, as the device may no longer answer."""
    import torch

    frames = [
        frame
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get('__name__', '').startswith(_KERNEL_MODULES)
    ]
    if not frames or isinstance(error, torch.OutOfMemoryError):
        return None
    inputs = {name: value for frame in frames for name, value in frame.f_locals.items() if name in _INPUTS}
    shapes = ', '.join(
        f'{name} {list(value.shape)} {value.dtype}' if isinstance(value, torch.Tensor) else f'{name} {value}'
        for name in _INPUTS
        if (value := inputs.get(name)) is not None
    )
    backend = backends.last_used() or 'flash'
    other = 'fused' if backend == 'flash_2' else 'flash_2'
    return (
        f'The {backend} attention kernel failed with {type(error).__name__}: {error}\n'
        f'  Inputs: {shapes}\n'
        f'  Versions: {backends.stack()}\n'
        '  The step is not retried, as device memory may be corrupt. '
        f'Restart with --attention_backend {other}, or {backends.remedy(backend)}. '
        '`swift-guard doctor` checks this node.'
    )
