"""Load the real flash-linear-attention (fla) in a forked rank, with its kernels interpreted on the CPU."""

import contextlib
import sys

from tests.harness import interpreted_triton, release_folder

OLD_FLA, NEW_FLA = '0.5.2', '0.6.2'


def folder(release):
    """Return the folder that holds this release of fla."""
    return str(release_folder(f'fla-core=={release}'))


def load(path):
    """Import fla from this folder, and return the three functions that Megatron and mcore-bridge use, by name."""
    sys.path.append(path)
    interpreted_triton.install()
    import fla.utils

    for module in (fla.utils, *(module for name, module in sys.modules.items() if name.startswith('fla.utils.'))):
        module.custom_device_ctx = lambda index: contextlib.nullcontext()
    from fla.modules.convolution import causal_conv1d
    from fla.modules.l2norm import l2norm
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    for name, module in sys.modules.items():
        if name.startswith('fla.ops.'):
            module.range = interpreted_triton.counting
    return {'l2norm': l2norm, 'causal_conv1d': causal_conv1d, 'chunk_gated_delta_rule': chunk_gated_delta_rule}
