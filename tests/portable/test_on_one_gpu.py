"""Parallel layouts match transformers, with several ranks on one GPU that communicate over real NCCL.

NCCL refuses two ranks on one device of one host. So each rank is a node of its own, with its own NCCL_HOSTID.
The `cpu` cases run the same jobs on CPU ranks, and so check this file where there is no GPU.
"""

from typing import NamedTuple

import pytest

from tests.harness import long
from tests.harness.nodes import Nodes
from tests.harness.ranks import CPU_ENV
from tests.harness.reference import reference_history
from tests.harness.training import BALANCED, BF16, LEAN, ON_GPU, RESUMABLE, argv, train

pytestmark = pytest.mark.parametrize('device', [pytest.param('cuda', marks=pytest.mark.accelerator), long('cpu')])

ON_LOOPBACK = {'NCCL_SOCKET_IFNAME': 'lo', 'NCCL_IB_DISABLE': 1, 'NCCL_DEBUG': 'WARN', 'CUDA_DEVICE_MAX_CONNECTIONS': 1}
ENVIRONMENTS = {'cuda': {**ON_GPU, **ON_LOOPBACK}, 'cpu': CPU_ENV}
TP = {'tensor_model_parallel_size': 2, 'sequence_parallel': True}
PP = {'pipeline_model_parallel_size': 2}


class Case(NamedTuple):
    job: str
    model_family: str
    ranks: int
    flags: dict
    env: dict


CASES = {
    'dp-overlap': Case('sft', 'qwen3', 2, {'overlap_grad_reduce': True, 'overlap_param_gather': True}, {}),
    'tp-lean': Case('sft', 'qwen3', 2, TP, LEAN),
    'vpp': Case('sft', 'qwen3', 2, {**PP, 'virtual_pipeline_model_parallel_size': 2}, {}),
    'cp': Case('sft', 'qwen3', 2, {'context_parallel_size': 2}, {}),
    'moe-tp': Case('sft', 'qwen3_moe', 2, TP, {}),
    'moe-tp-ep': Case('sft', 'qwen3_moe', 2, {**TP, 'expert_model_parallel_size': 2}, {}),
    'dpo-dp-pp-balanced': Case('dpo', 'qwen3', 4, {**PP, 'micro_batch_size': 1, 'dataloader_num_workers': 1}, BALANCED),
}


def separate_hosts(count):
    return {node: {'NCCL_HOSTID': f'node-{node}'} for node in range(count)}


@pytest.mark.parametrize('case', CASES)
def test_a_layout_matches_transformers(request, tiny, tmp_path, case, device):
    job, family, count, layout, variables = CASES[case]
    flags = {**request.getfixturevalue(job), **tiny(family)}
    env = {**ENVIRONMENTS[device], **variables}
    run = train({**flags, **layout}, tmp_path, nodes=count, env=env, node_env=separate_hosts(count))
    expected = reference_history(flags)
    assert run.losses == pytest.approx(expected['loss'], rel=1e-3)
    assert run.metric('grad_norm') == pytest.approx(expected['grad_norm'], rel=1e-2)
    assert run.record['device'] == device
    assert (tmp_path / 'swift_guard_ranks.json').exists()  # so the device's events were read


def test_verify_on_two_nodes(sft, tiny, tmp_path, device):
    flags = {**sft, **tiny('qwen3_moe'), **BF16, **RESUMABLE, 'output_dir': tmp_path, 'global_batch_size': 8}
    command = ['megatron', 'sft', *argv({**flags, 'expert_model_parallel_size': 2})]
    env = {**ENVIRONMENTS[device], 'SWIFT_GUARD_MODE': 'verify'}
    nodes = Nodes(command, nodes=2, env=env, node_env=separate_hosts(2))
    assert 'The job trains the same model as one rank' in nodes.wait(540).succeeded().output
