"""device-binding: ranks, threads and workers are bound to their device, on a simulated NPU."""

import queue

import pytest

from swift_guard.patching import Versions
from tests.harness.fake_npu import on_npu
from tests.harness.nodes import run_python
from tests.harness.ranks import in_process, python_path, run_ranks
from tests.harness.releases import needs
from tests.harness.training import RESUMABLE, train, without

ASYNC_SAVES = 'megatron.core.dist_checkpointing.strategies.async_utils'
UNBOUND = 'Could not compute stream ID on device -1'


def test_a_plugin_can_make_a_tensor(sft, tmp_path):
    (tmp_path / 'plugin.py').write_text(
        'import swift_guard, torch\nWEIGHTS = torch.ones(2, device=swift_guard.get_device())'
    )
    flags = {**sft, 'train_iters': 1, 'external_plugins': tmp_path / 'plugin.py'}
    assert UNBOUND in train(flags, tmp_path / 'unpatched', **on_npu(without('device-binding'))).job.errors[0]
    assert len(train(flags, tmp_path / 'patched', **on_npu()).losses) == 1


def test_checkpoint_readers_are_bound(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'train_iters': 1, 'save_safetensors': False}
    flags['mcore_model'] = train(flags, tmp_path / 'first').checkpoint(1)
    (error,) = train(flags, tmp_path / 'unpatched', **on_npu(without('device-binding'))).job.errors
    # Older releases of ms-swift drop a reader's exception, and then fail on what it has not read.
    assert UNBOUND in error or 'assert len(tensors) == len(rename_mapping[k])' in error
    assert len(train(flags, tmp_path / 'patched', **on_npu()).losses) == 1


def run_save_worker(cuda_devices):
    """The worker's real loop, in a process that has bound nothing, as after a spawn."""
    import torch
    from megatron.core.dist_checkpointing.strategies.async_utils import PersistentAsyncCaller

    from tests.harness.fake_npu.runtime import bound_device

    if cuda_devices:  # as transfer_to_npu would have it
        torch.cuda.device_count, torch.cuda.set_device = lambda: cuda_devices, torch.npu.set_device
    requests = queue.Queue()
    requests.put('DONE')
    PersistentAsyncCaller.async_loop(7, requests, queue.Queue(), queue.Queue())
    return bound_device()


@needs(ASYNC_SAVES)
@pytest.mark.skipif(Versions('megatron-core', below='0.16').match(), reason='Its worker takes no device.')
def test_the_save_worker_takes_its_own_ranks_device():
    """Rank 7 is local rank 3 on the second node, when 4 of each node's 8 devices are used."""
    off = on_npu(without('device-binding'))
    assert 'ZeroDivisionError' in run_ranks(run_save_worker, 0, **off).errors[0]
    assert in_process(run_save_worker, 8, **off) == 7
    assert [in_process(run_save_worker, devices, **on_npu()) for devices in (0, 8)] == [3, 3]


@pytest.mark.long
@needs(ASYNC_SAVES)
def test_an_async_save_with_the_real_worker_process(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'train_iters': 1, 'async_save': True, 'use_persistent_ckpt_worker': True}
    assert list(train(flags, tmp_path).checkpoint(1).glob('iter_*/*.distcp'))


def test_more_local_ranks_than_devices(sft, tmp_path):
    error = train(sft, tmp_path, **on_npu({'LOCAL_RANK': 8})).job.errors[0]
    assert 'Local rank 8 has no device: this node shows 8 npu devices. Lower NPROC_PER_NODE to 8' in error


@pytest.mark.parametrize('env, device', [(without('device-binding'), 'None'), ({}, '3')], ids=['off', 'on'])
def test_a_rank_is_bound_before_megatron_is_imported(env, device):
    result = run_python(
        'import sys\n'
        'from tests.harness.fake_npu.runtime import bound_device\n'
        'def stop(event, args):\n'
        '    if event == "import" and args[0].startswith("megatron"): sys.exit(str(bound_device()))\n'
        'sys.addaudithook(stop)\n'
        'import swift.megatron',
        env={**env, 'RANK': 0, 'LOCAL_RANK': 3, 'PYTHONPATH': python_path(on_npu()['import_path'])},
    )
    assert result.stderr.splitlines()[-1] == device
