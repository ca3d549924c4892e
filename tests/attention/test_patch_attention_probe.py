"""attention-probe: the real Transformer Engine chooses among fake kernels, which are broken on one node."""

import os
import sys
from types import SimpleNamespace

import pytest

from swift_guard.attention.geometry import Geometry
from tests.harness import long
from tests.harness.real_te import NEW_TE, OLD_TE
from tests.harness.reference import reference_history
from tests.harness.releases import needs_fault
from tests.harness.training import train, without

both_engines = pytest.mark.parametrize('te', [OLD_TE, long(NEW_TE)])


class Cluster:
    """Simulated H200 nodes that run a job, and record which attention kernels each node calls."""

    def __init__(self, flags, hopper, folder):
        self.flags = flags
        self.hopper = hopper
        self.folder = folder

    def train(self, faults='', *setups, te=OLD_TE, env=None, nodes=2, ranks=1, **flags):
        """Run the job. `faults`, such as `flash_3:segfault`, breaks kernels on the last node only."""
        node_env = {node: {'FAKE_CALLS': self.folder / f'calls{node}'} for node in range(nodes)}
        node_env[nodes - 1]['FAKE_FAULTS'] = faults
        options = {'nodes': nodes, 'ranks': ranks, 'env': env, 'node_env': node_env, 'import_path': self.hopper(te)}
        return train({**self.flags, **flags}, self.folder / 'out', *setups, **options)

    def trained_with(self, node):
        """Return the backends that the node has called in training."""
        return {backend for phase, backend, _, _ in self._calls(node) if phase == 'train'}

    def probe_count(self, node):
        """Return how many probe processes have called a kernel on the node."""
        return len({pid for phase, _, _, pid in self._calls(node) if phase == 'probe'})

    def _calls(self, node):
        """Return the phase, the backend, the direction and the process id of each kernel call on the node."""
        path = self.folder / f'calls{node}'
        if not path.exists():
            return []
        return [line.split() for line in path.read_text().splitlines()]


@pytest.fixture
def cluster(flash_sft, hopper, tmp_path):
    return Cluster(flash_sft, hopper, tmp_path)


@pytest.fixture
def reference_loss(sft):
    return pytest.approx(reference_history(sft)['loss'][:1], rel=2e-3)


def test_unpatched_ms_swift_crashes_in_the_first_step(cluster):
    assert cluster.train('flash_3:segfault', env=without('attention-probe')).job.exit_codes[1] == -11


def test_unpatched_ms_swift_trains_on_wrong_numbers(cluster, sft):
    run = cluster.train('flash_3:wrong-backward', env=without('attention-probe'), nodes=1)
    assert run.metric('grad_norm')[0] != pytest.approx(reference_history(sft)['grad_norm'][0], rel=2e-2)


@pytest.mark.parametrize(
    'te, fault, reason',
    [
        (OLD_TE, 'raise', 'raised ValueError: basic_string::_M_create'),
        long(OLD_TE, 'segfault', 'crashed with SIGSEGV'),
        long(OLD_TE, 'hang', 'hung for 15 s'),
        long(OLD_TE, 'wrong-forward', 'returned wrong numbers: its output'),
        long(NEW_TE, 'wrong-backward', 'returned wrong numbers: its key gradient'),
    ],
)
def test_both_nodes_fall_back_when_the_kernel_of_one_is_broken(cluster, reference_loss, sft, te, fault, reason):
    env = {'SWIFT_GUARD_PROBE_TIMEOUT': 15} if fault == 'hang' else None
    run = cluster.train(f'flash_3:{fault}', te=te, env=env)
    assert run.losses == reference_loss
    assert run.metric('grad_norm')[0] == pytest.approx(reference_history(sft)['grad_norm'][0], rel=2e-2)
    assert cluster.trained_with(0) == {'flash_2'}
    assert cluster.trained_with(1) == {'flash_2'}
    assert run.job.output.count('Attention falls back to flash_2') == 1
    assert 'To fix flash_3, rebuild' in run.job.output
    (failure,) = [result for result in run.record['attention']['results'] if result['status'] == 'failed']
    assert failure['node'].startswith('node 1')
    assert failure['backend'] == 'flash_3'
    assert failure['detail'].startswith(reason)
    assert f'On {failure["node"]}: flash_3 {reason}' in run.job.output


@both_engines
def test_each_device_is_probed_once_and_a_healthy_node_keeps_the_engines_choice(cluster, reference_loss, te):
    run = cluster.train(te=te, nodes=1, ranks=2, tensor_model_parallel_size=2)
    assert run.losses == reference_loss
    assert cluster.trained_with(0) == {'flash_3'}
    assert cluster.probe_count(0) == 2
    assert 'WARNING:swift-guard' not in run.job.output
    attention = run.record['attention']
    assert attention['backend'] == 'flash_3'
    assert attention['fell_back'] is False
    expected = {'heads': 2, 'kv_heads': 1, 'key_size': 16, 'dtype': 'bfloat16'}
    assert {key: attention['geometry'][key] for key in expected} == expected


def break_the_second_device():
    if os.environ['LOCAL_RANK'] == '1':
        os.environ['FAKE_FAULTS'] = 'flash_3:wrong-forward'


@pytest.mark.long
def test_a_fault_on_a_nodes_second_device_is_found(cluster, reference_loss):
    run = cluster.train('', break_the_second_device, nodes=1, ranks=2)
    assert run.losses == reference_loss
    assert 'away from the fp32 result, on device 1 only' in run.job.output


@pytest.mark.parametrize('packed, value_size', [(True, 192), (False, 128)])
def test_latent_attention_is_probed_at_the_sizes_that_it_runs(packed, value_size):
    sizes = {'qk_head_dim': 128, 'qk_pos_emb_head_dim': 64, 'v_head_dim': 128, 'num_attention_heads': 16}
    others = {'tensor_model_parallel_size': 2, 'params_dtype': 'bfloat16', 'attention_dropout': 0, 'window_size': None}
    geometry = Geometry.from_config(SimpleNamespace(multi_latent_attention=True, **sizes, **others), packed)
    assert geometry.key_size == 192
    assert geometry.value_size == value_size


@pytest.mark.long
@both_engines
def test_cudnn_is_the_last_fallback(cluster, reference_loss, te):
    run = cluster.train('flash_3:raise,flash_2:raise', te=te, nodes=1, env={'NVTE_FLASH_ATTN': 1})
    assert run.losses == reference_loss
    assert cluster.trained_with(0) == {'fused'}


@pytest.mark.long
def test_a_padded_job_is_probed_with_padded_input(cluster, reference_loss):
    run = cluster.train('flash_3:wrong-backward', nodes=1, padding_free=False)
    assert run.losses == reference_loss
    assert cluster.trained_with(0) == {'flash_2'}
    assert run.record['attention']['geometry']['packed'] is False


@both_engines
@needs_fault('flash-version-flag')
def test_a_pinned_version_is_never_replaced(cluster, te):
    run = cluster.train('flash_3:raise', te=te, attention_backend='flash_3')
    for error in run.job.errors:
        assert '--attention_backend flash_3 failed its probe' in error
        assert 'flash_3 raised ValueError' in error
    assert cluster.trained_with(0) == set()


@pytest.mark.long
def test_with_no_backend_left_each_reason_is_given(cluster):
    (error,) = cluster.train('flash_3:raise,flash_2:wrong-forward', nodes=1, env={'NVTE_FUSED_ATTN': 0}).job.errors
    for text in ('No attention backend works', 'flash_3 raised', 'flash_2 returned wrong', 'by NVTE_FUSED_ATTN=0'):
        assert text in error


def child_cannot_start():
    sys.executable = '/bin/false'


def test_a_probe_that_cannot_run_does_not_stop_a_healthy_job(cluster, reference_loss):
    run = cluster.train('', child_cannot_start, nodes=1)
    assert run.losses == reference_loss
    assert 'could not be probed' in run.job.output


def on_an_npu():
    sys.modules['swift_guard.attention.patch_attention_probe'].device_type = lambda: 'npu'


def test_nothing_is_probed_on_an_npu(cluster):
    run = cluster.train('', on_an_npu, nodes=1)
    run.job.succeeded()
    assert cluster.probe_count(0) == 0
    assert 'attention' not in run.record
