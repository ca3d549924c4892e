"""Run ms-swift's Megatron trainer without CUDA or Transformer Engine. No fix depends on this package.

The trainer, Megatron's parallelism, the checkpoints and LoRA remain upstream's code. Only the kernels and the device
are replaced, and nothing here is imported unless one of two settings asks for it.

SWIFT_GUARD_KERNELS=torch replaces Transformer Engine and fla with plain PyTorch, on any device:

    stand_ins.py       Puts the replacements where upstream looks for the native libraries. Start reading here.
    te_package.py      Lists the modules and names of the replacement `transformer_engine` package.
    kernels/           Has the layers, the attention and the optimizer themselves.
    support.py         Refuses the flags and features that need native kernels.

SWIFT_GUARD_DEVICE=cpu uses those kernels too, and runs the ranks on the CPU, over gloo:

    cpu_torch.py       Makes torch use the CPU wherever CUDA is requested.
    cpu_megatron.py    Adapts the places in upstream for which that is not enough.
    cpu_offload.py     Lets `--optimizer_cpu_offload` run although all tensors are already on the CPU.

The tests are in `tests/portable/`. Those in `tests/contracts/` compare the kernels with the real libraries.
docs/architecture.md describes the portable backend and its limits.
"""

from swift_guard import settings
from swift_guard.patching import Hooks
from swift_guard.portable import stand_ins


def hooks() -> list[Hooks]:
    """Return the hooks that the settings ask for. For a job on the CPU, also hide the machine's accelerators."""
    if not settings.on_cpu():
        return [stand_ins.HOOKS]

    from swift_guard.portable import cpu_megatron

    cpu_megatron.hide_accelerators()
    return [cpu_megatron.HOOKS, stand_ins.HOOKS]
