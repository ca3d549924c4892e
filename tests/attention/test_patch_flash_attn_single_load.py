"""flash-attn-single-load: FlashAttention-3's interface runs once, so Transformer Engine's operators stay live."""

import importlib
import sys

import pytest

from tests.harness import fake_hopper
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV, in_process, python_path
from tests.harness.real_te import OLD_TE
from tests.harness.releases import needs
from tests.harness.training import without

NAMES = ['flash_attn_interface', 'flash_attn_3.flash_attn_interface']

# This program checks the operators without any code of swift-guard, and never calls one that may be freed.
ARE_OPERATORS_LIVE = """
import mcore_bridge
from torch._library.custom_ops import OPDEFS
from transformer_engine.pytorch.attention.dot_product_attention import backends
bound = backends.flash_attn_varlen_func_v3.__globals__
for operator in bound['_flash_attn_forward'], bound['_flash_attn_backward'], backends._flash_attn_fwd_v3:
    print('live' if OPDEFS[operator._qualname] is operator else 'stale')
"""


@needs('mcore_bridge')
@pytest.mark.parametrize('env, state', [(without('flash-attn-single-load'), 'stale'), ({}, 'live')], ids=['off', 'on'])
def test_importing_mcore_bridge_beside_two_copies(hopper, env, state):
    """Without the patch, the import leaves Transformer Engine with freed operators. With it, they are live."""
    env = {**CPU_ENV, **env, 'PYTHONPATH': python_path(hopper(OLD_TE))}
    env['TORCH_CUDA_ARCH_LIST'] = '9.0'  # megatron-core 0.15 compiles on import, and torch 2.8 asks a GPU for this
    result = run_python(ARE_OPERATORS_LIVE, env=env)
    assert result.stdout.split() == [state] * 3, result.stderr


def import_in_order(folder, names):
    """Import the interface under both names, and return what the test needs to know about the result."""
    sys.path.insert(0, str(folder))
    first, second = (importlib.import_module(name) for name in names)
    package = sys.modules['flash_attn_3']
    return {
        'one_module': first is second is package.flash_attn_interface,
        'runs': package._C.runs,
        'has_operators': hasattr(first, '_flash_attn_forward'),
    }


@pytest.mark.parametrize('names', [NAMES, NAMES[::-1]], ids=['top-level-first', 'packaged-first'])
@pytest.mark.parametrize('layout', ['top-level', 'packaged', 'both', 'shim', 'reverse-shim', 'eager-package'])
def test_both_names_are_one_module_that_ran_once(tmp_path, layout, names):
    fake_hopper.install_fa3(tmp_path, layout)
    result = in_process(import_in_order, tmp_path, names)
    assert result['one_module']
    assert result['runs'] == 1
    assert result['has_operators']


def test_a_machine_without_flash_attention_3_still_has_neither_name():
    assert run_python('import importlib.util as u; print(u.find_spec("flash_attn_interface"))').stdout == 'None\n'
