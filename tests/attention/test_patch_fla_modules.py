import pytest

from tests.harness import fla_node
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV, python_path
from tests.harness.releases import needs
from tests.harness.training import without

pytestmark = needs('megatron.core.ssm.gated_delta_net')

# Without the hook that puts the portable kernels in fla's place.
WHAT_QWEN3_5_FINDS = """
from swift_guard.portable import stand_ins
stand_ins.HOOKS.after[:] = [hook for hook in stand_ins.HOOKS.after if hook[1] is not stand_ins.bind_linear_attention]
import swift.megatron
from megatron.core.ssm import gated_delta_net
from mcore_bridge.model.modules import gated_delta_net as bridge
from mcore_bridge.model.mm_gpts import qwen3_5
found = (bridge.l2norm, bridge.causal_conv1d, bridge.chunk_gated_delta_rule, qwen3_5._fla_causal_conv1d)
print(*(callable(function) for function in found))
"""


def what_qwen3_5_finds(release, env):
    path = python_path([fla_node.folder(release)])
    result = run_python(WHAT_QWEN3_5_FINDS, env={**CPU_ENV, **env, 'PYTHONPATH': path})
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def test_a_new_fla_is_found():
    assert what_qwen3_5_finds(fla_node.NEW_FLA, without('fla-modules')) == {'False'}
    assert what_qwen3_5_finds(fla_node.NEW_FLA, {}) == {'True'}


@pytest.mark.long
def test_an_old_fla_is_left_alone():
    assert what_qwen3_5_finds(fla_node.OLD_FLA, {}) == {'True'}
