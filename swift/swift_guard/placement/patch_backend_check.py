"""backend-check: say what to do when the accelerator or Transformer Engine is missing.

Upstream: `swift.megatron` imports Transformer Engine and calls CUDA without checking that either is there.

Problem: the job dies with a traceback from deep inside an import. The traceback names no remedy.

Fix: check both before Megatron is imported, and check the accelerator again when the job's arguments are built.
"""

from importlib.util import find_spec

from swift_guard import SwiftGuardError, settings
from swift_guard.device import device_type
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Original, later_flag

PATCH = Patch(
    group='convenience',
    fault='Without an accelerator or Transformer Engine, Megatron fails deep inside an import and names no remedy.',
    retire_when='ms-swift runs Megatron without Transformer Engine.',
    stops_job='No accelerator or no Transformer Engine is found.',
)

NO_ACCELERATOR = (
    'No GPU or NPU is visible. Check the driver and CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES, '
    'or set SWIFT_GUARD_DEVICE=cpu to train on the CPU.'
)
NO_TRANSFORMER_ENGINE = (
    'Transformer Engine is not installed. Install it with `pip install --no-build-isolation ".[cuda]"` in the '
    'swift-guard checkout, or set SWIFT_GUARD_KERNELS=torch to train with plain-PyTorch kernels.'
)


@PATCH.before_import('swift.megatron')
def require_kernels() -> None:
    """Raise if Megatron would fail to import for lack of Transformer Engine."""
    if settings.portable_kernels() or find_spec('transformer_engine'):
        return
    kind = device_type()
    if kind == 'cpu':
        raise SwiftGuardError(NO_ACCELERATOR)
    if kind == 'cuda':
        raise SwiftGuardError(NO_TRANSFORMER_ENGINE)
    # On an NPU there is nothing to report: MindSpeed is about to supply a `transformer_engine` package.


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def require_accelerator(original: Original[None], self: Arguments) -> None:
    """Raise if the job would run on the CPU although the user has not asked for that."""
    accelerator_is_missing = device_type() == 'cpu' and not settings.on_cpu()
    # Ray's driver skips Megatron's start-up, and needs no accelerator.
    if accelerator_is_missing and not later_flag(self, 'skip_megatron_init'):
        raise SwiftGuardError(NO_ACCELERATOR)
    original(self)
