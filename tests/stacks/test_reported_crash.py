"""`ValueError: basic_string::_M_create`, on the stack of https://github.com/modelscope/ms-swift/issues/9123.

No GPU is needed. A live operator refuses the CPU tensors, and a freed one crashes before it gets that far.
"""

import pytest

from swift_guard.patching.versions import installed_version
from tests.harness import real_fa3, real_te
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV, python_path
from tests.harness.training import without

pytestmark = [
    pytest.mark.stack,
    pytest.mark.skipif(
        not installed_version('torch').startswith(f'{real_fa3.TORCH}.') or not installed_version('mcore-bridge'),
        reason=f'The binary is built for torch {real_fa3.TORCH}, and the crash needs mcore-bridge.',
    ),
]
OFF = without('flash-attn-single-load')
LIVE = "NotImplementedError: Could not run 'flash_attn_3::_flash_attn_forward' with arguments from the 'CPU' backend"

# Transformer Engine imports one name, and mcore-bridge then imports the other.
THE_TWO_IMPORTS = """
from flash_attn_3.flash_attn_interface import flash_attn_varlen_func
from tests.harness.real_fa3 import calls
calls.in_forks(flash_attn_varlen_func, 'flash_attn_interface')
"""
THE_REAL_IMPORTS = """
import swift.megatron
from transformer_engine.pytorch.attention.dot_product_attention import backends
from tests.harness.real_fa3 import calls
calls.in_forks(backends.flash_attn_varlen_func_v3, 'mcore_bridge')
"""


@pytest.fixture(scope='module')
def outcomes(tmp_path_factory):
    node = python_path([real_fa3.install(tmp_path_factory.mktemp('node')), *real_te.import_path(real_te.OLD_TE)])

    def run(program, env):
        result = run_python(program, env={**CPU_ENV, **env, 'PYTHONPATH': node})
        assert result.returncode == 0, result.stderr
        lines = [line for line in result.stdout.splitlines() if line.startswith('outcome:')]
        assert len(lines) == 16
        return lines

    return run


def with_the_patch_off(outcomes, program):
    """Yield the outcomes of several processes, because the new operator may get the freed one's address by chance."""
    return (outcome for _ in range(8) for outcome in outcomes(program, OFF))


def test_the_reported_error_appears_with_the_patch_off(outcomes):
    unpatched = with_the_patch_off(outcomes, THE_TWO_IMPORTS)
    assert any('ValueError: basic_string::_M_create' in outcome for outcome in unpatched)


def test_ms_swifts_own_imports_crash_with_the_patch_off(outcomes):
    unpatched = with_the_patch_off(outcomes, THE_REAL_IMPORTS)
    # Which one appears depends on what has overwritten the freed operator. The last one means that nothing has.
    crashes = ('signal', 'basic_string', 'std::bad_alloc', 'schema_.has_value() INTERNAL ASSERT FAILED')
    assert any(crash in outcome for outcome in unpatched for crash in crashes)


@pytest.mark.parametrize('program', [THE_TWO_IMPORTS, THE_REAL_IMPORTS], ids=['two-imports', 'real-imports'])
def test_the_operator_is_live_with_the_patch_on(outcomes, program):
    assert [outcome for outcome in outcomes(program, {}) if LIVE not in outcome] == []
