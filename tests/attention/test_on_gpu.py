"""On a GPU, the real kernels pass the probe, and the real operators are live."""

from importlib.util import find_spec

import pytest

from swift_guard.attention.geometry import Geometry
from swift_guard.attention.probe import Probe
from tests.harness.nodes import run_python

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.skipif(not find_spec('transformer_engine'), reason='Transformer Engine is not installed'),
]

GEOMETRIES = {
    'qwen3.5-tp8': Geometry(2, 1, 256, 256),
    'qwen3': Geometry(32, 8, 128, 128),
    'fp16-window': Geometry(4, 4, 64, 64, dtype='float16', window=32),
    'padded': Geometry(8, 2, 128, 128, packed=False),
}


@pytest.mark.parametrize('geometry', GEOMETRIES)
@pytest.mark.parametrize('backend', ['flash_2', 'flash_3', 'flash_4', 'fused'])
def test_a_real_kernel_passes_the_probe(backend, geometry):
    result = Probe(backend, GEOMETRIES[geometry], 'cuda:0').result()
    if result['status'] == 'unavailable':
        pytest.skip(f'{backend} {result["detail"]}')
    assert result['status'] == 'passed', result['detail']
    assert result['backend'] == backend


def test_the_real_operators_are_live_after_importing_mcore_bridge():
    if not find_spec('flash_attn_3') or not find_spec('mcore_bridge'):
        pytest.skip('FlashAttention-3 or mcore-bridge is not installed')
    result = run_python(
        'import mcore_bridge\nfrom swift_guard.attention import operators\nprint(operators.find_stale())'
    )
    assert result.stdout.endswith('[]\n'), result.stderr
