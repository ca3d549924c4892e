"""Checks of an Ascend stack. They read only what is installed, as a broken stack cannot be imported."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from swift_guard.patching.locating import find_real_spec
from swift_guard.patching.versions import code_folder, installed_version, release, unused_megatron_clone
from swift_guard.preflight.checks import Check


def check_megatron_copies() -> Iterator[Check]:
    """A clone on PYTHONPATH beside pip's copy is common on Ascend."""
    places = dict.fromkeys(Path(folder, 'megatron/core').resolve() for folder in sys.path)
    copies = [str(copy) for copy in places if (copy / '__init__.py').is_file()]
    if len(copies) > 1:
        used = f'release {installed_version("megatron-core")} in {code_folder("megatron-core")}'
        detail = f'Megatron is in {" and ".join(copies)}. Jobs import {used}; every node needs the same PYTHONPATH.'
        yield Check('megatron copies', 'warning', detail)
    if warning := unused_megatron_clone():
        yield Check('megatron path', 'warning', warning)


def check_stack() -> Iterator[Check]:
    if not find_real_spec('torch_npu'):
        return
    torch, torch_npu, megatron = map(installed_version, ('torch', 'torch-npu', 'megatron-core'))
    checks = []
    if torch and torch_npu and release(torch)[:2] != release(torch_npu)[:2]:
        checks.append(Check('torch_npu', 'fault', f'torch-npu {torch_npu} needs that release of torch, not {torch}.'))
    if not os.environ.get('ASCEND_HOME_PATH'):
        checks.append(Check('cann', 'warning', "ASCEND_HOME_PATH is not set. Source the CANN toolkit's set_env.sh."))
    if not find_real_spec('mindspeed'):
        checks.append(Check('mindspeed', 'fault', f'It is not installed. Install its branch for Megatron {megatron}.'))
    if any(installed_version(f'transformer-engine-{part}') for part in ('torch', 'cu12', 'cu13')):
        detail = "A CUDA build is installed, which breaks MindSpeed's import. Uninstall all transformer_engine parts."
        checks.append(Check('transformer_engine', 'fault', detail))
    yield from checks or [Check('ascend', 'ok', 'torch_npu fits torch, and nothing conflicts with MindSpeed')]
