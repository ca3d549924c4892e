"""fla-modules: Qwen3.5's kernels can be imported from an old and from a new release of fla."""

import pytest

from tests.harness import fla_node
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV, python_path
from tests.harness.releases import needs
from tests.harness.training import without

pytestmark = needs('megatron.core.ssm.gated_delta_net')

# Print whether each of Qwen3.5's kernels was imported, without the hook that puts portable kernels in their place.
ARE_KERNELS_IMPORTED = """
from swift_guard.portable import stand_ins
stand_ins.HOOKS.after[:] = [hook for hook in stand_ins.HOOKS.after if hook[1] is not stand_ins.bind_linear_attention]
import swift.megatron
from megatron.core.ssm import gated_delta_net
from mcore_bridge.model.modules import gated_delta_net as bridge
from mcore_bridge.model.mm_gpts import qwen3_5
kernels = (bridge.l2norm, bridge.causal_conv1d, bridge.chunk_gated_delta_rule, qwen3_5._fla_causal_conv1d)
print(*(callable(function) for function in kernels))
"""


def are_kernels_imported(release, env):
    path = python_path([fla_node.folder(release)])
    result = run_python(ARE_KERNELS_IMPORTED, env={**CPU_ENV, **env, 'PYTHONPATH': path})
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def test_a_new_fla_is_found():
    assert are_kernels_imported(fla_node.NEW_FLA, without('fla-modules')) == {'False'}
    assert are_kernels_imported(fla_node.NEW_FLA, {}) == {'True'}


@pytest.mark.long
def test_an_old_fla_still_works():
    assert are_kernels_imported(fla_node.OLD_FLA, {}) == {'True'}
