"""Diagnoses where NCCL and HCCL behave unlike gloo. The traces and errors imitate those libraries' source code."""

import json
import sys
from types import SimpleNamespace

import pytest

from swift_guard.run import report
from swift_guard.supervision import activity, flight_recorder, root_cause
from swift_guard.supervision.inspector import DEAD, RAISED
from tests.harness import faults
from tests.harness.fake_npu import on_npu
from tests.harness.training import train
from tests.supervision.test_reports import status

AT_A_SYNC = [('/model.py', 3, 'item')]
ABORTED = {'state': DEAD, 'signal': 'SIGABRT', 'exit_code': 134, 'stack': AT_A_SYNC}


def entry(name, state, group='1'):
    return {'process_group': [group, ''], 'profiling_name': name, 'state': state, 'retired': state == 'completed'}


def batch(state):
    return [entry('nccl:send 0->1', 'scheduled'), entry('nccl:recv 0<-1', 'scheduled'), entry('nccl:coalesced', state)]


@pytest.mark.parametrize(
    'entries, awaited',
    [
        (batch('completed'), ''),
        (batch('completed') + batch('scheduled'), 'send'),
        ([*batch('completed'), entry('nccl:all_reduce', 'started', '2')], 'all_reduce'),
        ([entry('nccl:_all_gather_base', 'scheduled', '2'), *batch('completed')], 'all_gather_base'),
    ],
)
def test_a_finished_batch_of_sends_is_not_waited_for(entries, awaited):
    assert flight_recorder.oldest_pending(entries) == awaited


def test_hccls_trace_is_read(monkeypatch):
    trace = json.dumps({'entries': [entry('hccl:all_reduce', 'scheduled')]})
    module = SimpleNamespace(_dump_hccl_trace_json=lambda onlyActive: trace)
    monkeypatch.setitem(sys.modules, 'torch_npu._C._distributed_c10d', module)
    assert flight_recorder.pending_collective() == 'all_reduce'


def test_a_lost_node_is_named_before_the_ranks_that_nccl_aborted():
    findings = root_cause.diagnose(
        root_cause.FAILURE, 0, [status(rank, **ABORTED) for rank in range(8)], [*range(8, 16)]
    )
    assert findings['verdict'].startswith('No answer from ranks 8-15')


def test_an_abort_in_a_job_that_was_making_progress_is_the_cause():
    findings = root_cause.diagnose(root_cause.FAILURE, 1, [status(0, stack=AT_A_SYNC), status(1, **ABORTED)], [])
    assert findings['cause']['rank'] == 1
    assert findings['exit_code'] == 134


def test_ranks_that_nccl_aborted_at_its_timeout_point_at_the_one_still_running():
    statuses = [status(rank, **ABORTED, aborted_while_idle=True) for rank in range(3)]
    findings = root_cause.diagnose(root_cause.FAILURE, 600, [*statuses, status(3, stack=AT_A_SYNC)], [])
    assert findings['kind'] == 'hang'
    assert findings['cause']['rank'] == 3
    assert findings['exit_code'] == 124
    assert findings['verdict'].endswith('is in item() (model.py:3); the other 3 gave up waiting.')


def test_with_every_rank_in_the_collective_the_network_is_suspected():
    timed_out = status(0, RAISED, followed=True, error='RuntimeError: error code is 507048', device='npu')
    findings = report.with_metadata(
        root_cause.diagnose(root_cause.FAILURE, 1800, [timed_out, status(1)], []), 0, conclusive=True
    )
    assert findings['exit_code'] == 1
    assert 'network is probably at fault. Run the job again with `ASCEND_GLOBAL_LOG_LEVEL=2`' in report.render(findings)


def time_out_as_hccl_does():
    raise RuntimeError('NPU function error: AclrtSynchronizeStreamWithTimeout(copy_stream), error code is 507048')


def test_hccls_timeout_is_blamed_on_the_rank_that_never_came(sft, tmp_path):
    setups = faults.in_step(2, time_out_as_hccl_does, rank=0), faults.in_step(2, faults.spin, rank=1)
    run = train(sft, tmp_path, *setups, nodes=2)
    failure = report.newest(run.output_dir)
    assert failure['kind'] == 'hang'
    assert failure['cause']['rank'] == 1
    assert failure['exit_code'] == 124
    assert 'is in spin()' in failure['verdict']


@pytest.mark.parametrize(
    'device, env, seconds',
    [
        ('cuda', {}, 3600),
        ('npu', {}, 1744),
        ('npu', {'HCCL_EXEC_TIMEOUT': '600'}, 570),
        ('npu', {'HCCL_EXEC_TIMEOUT': '7200'}, 3600),
        ('npu', {'HCCL_EXEC_TIMEOUT': '0'}, 3600),
        ('npu', {'SWIFT_GUARD_HANG_TIMEOUT': '3600'}, 3600),
    ],
)
def test_the_default_timeout_is_below_hccls(monkeypatch, device, env, seconds):
    monkeypatch.delenv('HCCL_EXEC_TIMEOUT', raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert activity.hang_timeout(device) == seconds


def assert_on_the_device():
    raise RuntimeError('device-side assert triggered')


def test_remedies_name_the_npus_variables(sft, tmp_path):
    run = train(sft, tmp_path, faults.in_step(1, assert_on_the_device), **on_npu())
    text = report.render(report.newest(run.output_dir))
    assert 'ASCEND_LAUNCH_BLOCKING=1' in text
    assert 'CUDA_LAUNCH_BLOCKING' not in text
