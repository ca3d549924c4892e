from importlib.util import find_spec

from swift_guard import SwiftGuardError, settings
from swift_guard.device import device_type
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Original, later_flag

PATCH = Patch(
    group='convenience',
    fault='Without an accelerator or Transformer Engine, Megatron dies deep in an import and names no remedy.',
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
    if settings.portable_kernels() or find_spec('transformer_engine'):
        return
    # On an NPU, MindSpeed is about to supply the package.
    if problem := {'cpu': NO_ACCELERATOR, 'cuda': NO_TRANSFORMER_ENGINE}.get(device_type()):
        raise SwiftGuardError(problem)


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def require_accelerator(original: Original[None], self: Arguments) -> None:
    # Ray's driver skips Megatron's start-up and needs no accelerator.
    if device_type() == 'cpu' and not settings.on_cpu() and not later_flag(self, 'skip_megatron_init'):
        raise SwiftGuardError(NO_ACCELERATOR)
    original(self)
