"""Plain-PyTorch kernels and the CPU adaptor. Imported only when a setting asks for them."""

from swift_guard import settings
from swift_guard.patching import Hooks
from swift_guard.portable import stand_ins


def hooks() -> list[Hooks]:
    if not settings.on_cpu():
        return [stand_ins.HOOKS]
    from swift_guard.portable import cpu_megatron

    cpu_megatron.hide_accelerators()
    return [cpu_megatron.HOOKS, stand_ins.HOOKS]
