"""Check the software on an Ascend machine.

These checks only look at what is installed. They import nothing, because a broken stack cannot be imported.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from swift_guard.patching.locating import find_real_spec
from swift_guard.patching.versions import code_folder, installed_version, release, unused_megatron_clone
from swift_guard.preflight.checks import Check

# The distributions that only a CUDA build of Transformer Engine installs.
_CUDA_TE_DISTRIBUTIONS = ('transformer-engine-torch', 'transformer-engine-cu12', 'transformer-engine-cu13')


def check_megatron_copies() -> Iterator[Check]:
    """Warn if Megatron is installed more than once. On Ascend, a clone on PYTHONPATH beside pip's copy is common."""
    candidates = dict.fromkeys(Path(folder, 'megatron/core').resolve() for folder in sys.path)
    copies = [str(folder) for folder in candidates if (folder / '__init__.py').is_file()]
    if len(copies) > 1:
        yield Check(
            'megatron copies',
            'warning',
            f'Megatron is installed in {" and ".join(copies)}. '
            f'Jobs import release {installed_version("megatron-core")} in {code_folder("megatron-core")}. '
            'Set the same PYTHONPATH on every node, so that all nodes import the same copy.',
        )

    warning = unused_megatron_clone()
    if warning:
        yield Check('megatron path', 'warning', warning)


def check_stack() -> Iterator[Check]:
    """Check torch_npu, CANN and MindSpeed. Yield nothing on a machine without torch_npu."""
    if not find_real_spec('torch_npu'):
        return

    problems = list(_find_problems())
    if problems:
        yield from problems
    else:
        yield Check('ascend', 'ok', 'torch_npu is compatible with torch, and nothing conflicts with MindSpeed.')


def _find_problems() -> Iterator[Check]:
    """Yield a warning or a fault for each known mistake in an Ascend installation."""
    torch_version = installed_version('torch')
    torch_npu_version = installed_version('torch-npu')
    megatron_version = installed_version('megatron-core')

    if torch_version and torch_npu_version and release(torch_version)[:2] != release(torch_npu_version)[:2]:
        yield Check(
            'torch_npu',
            'fault',
            f'torch-npu {torch_npu_version} is not compatible with torch {torch_version}. '
            'Install releases of both that have the same major and minor version.',
        )
    if not os.environ.get('ASCEND_HOME_PATH'):
        yield Check('cann', 'warning', "ASCEND_HOME_PATH is not set. Source the CANN toolkit's set_env.sh.")
    if not find_real_spec('mindspeed'):
        yield Check(
            'mindspeed',
            'fault',
            f'MindSpeed is not installed. Install the MindSpeed branch for megatron-core {megatron_version}.',
        )
    if any(installed_version(name) for name in _CUDA_TE_DISTRIBUTIONS):
        yield Check(
            'transformer_engine',
            'fault',
            'A CUDA build of Transformer Engine is installed, which makes the import of MindSpeed fail. '
            'Uninstall every package whose name starts with transformer_engine.',
        )
