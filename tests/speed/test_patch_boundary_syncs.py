"""Layers read the boundaries of packed sequences from the host, and give the same bits."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest

from swift_guard.common import run_state
from swift_guard.patching import names
from tests.harness import config_models, fla_node, long
from tests.harness.exactness import record_gradients, record_npu_reads
from tests.harness.fake_npu import on_npu
from tests.harness.ranks import in_process
from tests.harness.real_te import NEW_TE
from tests.harness.training import ON_GPU, train, without

OFF = without('boundary-syncs')
BOUNDARIES = [0, 4, 12, 16]
GATED_DELTA = 'mcore_bridge.model.modules.gated_delta_net'
checks_boundaries = pytest.mark.skipif(
    not names.exists(f'{GATED_DELTA}:GatedDeltaNet._resolve_cu_seqlens'),
    reason='This mcore-bridge does not check the boundaries in the gated delta layer.',
)


def watch():
    """The rank's result has the gradients of each step, and the reads from the simulated NPU."""
    result = SimpleNamespace(gradients=record_gradients(), reads=record_npu_reads())
    return lambda: result


def off_and_on(flags, folder, env=None, **options):
    """Run the job without and with the patch, assert that the gradients are equal, and return the reads of both."""
    results = []
    for name, variables in (('unpatched', OFF), ('patched', {})):
        run = train(flags, folder / name, watch, env={**(env or {}), **variables}, **options)
        results.append(run.job.succeeded().results[0])
    unpatched, patched = results
    print(f'Unpatched: {dict(unpatched.reads)}\nPatched: {dict(patched.reads)}')
    assert len(unpatched.gradients) == 1
    assert patched.gradients == unpatched.gradients
    return unpatched.reads, patched.reads


@pytest.fixture
def job(sft):
    """Return the flags of one step with one micro-batch of two samples."""
    return {**sft, 'train_iters': 1, 'global_batch_size': 2, 'save_safetensors': False}


@pytest.fixture
def qwen3_next(job, tmp_path):
    return {**job, **config_models.one_step('qwen3_next', tmp_path / 'model', job['dataset']), 'global_batch_size': 2}


@pytest.mark.long
@checks_boundaries
def test_linear_attention_and_mtp_read_no_boundary_from_the_device(qwen3_next, tmp_path):
    flags = {**qwen3_next, 'mtp_num_layers': 1}
    unpatched, patched = off_and_on(flags, tmp_path, **on_npu())
    removed = unpatched - patched
    assert removed['gated_delta_net.py:_resolve_cu_seqlens'] == 2  # in the model's one such layer
    assert removed['multi_token_prediction.py:_roll_tensor_packed_seq'] >= 4 * 2 * 4
    for file in ('gated_delta', 'multi_token_prediction.py', 'attention.py', 'rope_utils.py'):
        assert not [place for place in patched if place.startswith(file)]


def call_the_layer_of_transformers():
    """Return the reads and the output of the layer that USE_MCORE_GDN=0 selects, which pads the packed sequences."""
    import swift.megatron  # noqa: F401
    import torch
    from mcore_bridge.model.gpts import qwen3_next

    torch.npu.set_device(3)
    # The simulated NPU has no convolution, so a running sum stands for transformers' part of the layer.
    qwen3_next._Qwen3NextGatedDeltaNet.forward = lambda self, hidden_states, attention_mask: hidden_states.cumsum(1)
    qwen3_next.get_cuda_rng_tracker = mock.MagicMock()
    layer = object.__new__(qwen3_next.Qwen3NextGatedDeltaNet)
    vars(layer)['config'] = SimpleNamespace(sequence_parallel=False)
    boundaries = on_device(BOUNDARIES, 'npu:3')
    packed = SimpleNamespace(qkv_format='thd', cu_seqlens_q=boundaries, max_seqlen_q=torch.tensor(8), num_samples=3)
    reads = record_npu_reads()
    output, _ = layer.forward(torch.ones(16, 1, 1).to('npu:3'), packed_seq_params=packed)
    return reads.total(), output.flatten().tolist()


def test_the_layer_of_transformers_slices_on_the_host():
    positions = [*range(1, 5), *range(1, 9), *range(1, 5)]
    assert in_process(call_the_layer_of_transformers, **on_npu(OFF)) == (4 * 3, positions)
    assert in_process(call_the_layer_of_transformers, **on_npu()) == (0, positions)


def watch_the_splits():
    """The rank's result has the gradients, and the type of the boundaries in each split of the sequences."""
    from mcore_bridge.model.modules import gated_delta_net

    result = SimpleNamespace(gradients=record_gradients(), split_with=[])
    split = gated_delta_net._unpack_sequence

    def noted_split(tokens, boundaries, dim):
        result.split_with.append(type(boundaries).__name__)
        return split(tokens, boundaries, dim)

    gated_delta_net._unpack_sequence = noted_split
    return lambda: result


@pytest.mark.long
@pytest.mark.skipif(
    not names.exists('megatron.core.ssm.gated_delta_net:tensor_a2a_cp2hp'),
    reason='This megatron-core has no context parallelism for the gated delta layer.',
)
def test_context_parallelism_gives_the_same_bits(qwen3_next, tmp_path):
    flags = {**qwen3_next, 'context_parallel_size': 2, 'mtp_num_layers': 1}
    unpatched = train(flags, tmp_path / 'unpatched', watch_the_splits, ranks=2, env=OFF).job.succeeded().results[0]
    patched = train(flags, tmp_path / 'patched', watch_the_splits, ranks=2).job.succeeded().results[0]
    assert patched.gradients == unpatched.gradients
    assert unpatched.split_with == ['Tensor'] * 2
    assert patched.split_with == ['HostBackedBoundaries'] * 2


@pytest.mark.long
def test_mindspeed_reads_no_boundary_from_the_device(job, mindspeed, tmp_path):
    flags = {**job, 'gradient_accumulation_fusion': False}  # that kernel is not simulated
    unpatched, patched = off_and_on(flags, tmp_path, import_path=mindspeed, timeout=600)
    # Four layers read two lists, in the forward pass and again in the recomputation.
    assert unpatched - patched == {'backend.py:forward': 4 * 2 * 2}
    assert patched['backend.py:forward'] == 0


def call_mindspeed_attention_for_context_parallelism():
    """Return the reads in MindSpeed's other attention class, and the boundaries that its ring attention gets."""
    import swift.megatron  # noqa: F401
    import torch
    from megatron.core.packed_seq_params import PackedSeqParams
    from mindspeed.core.context_parallel import dot_product_attention

    torch.npu.set_device(0)
    boundaries = on_device(BOUNDARIES, 'npu:0')
    packed = PackedSeqParams(cu_seqlens_q=boundaries, cu_seqlens_kv=boundaries, cu_seqlens_q_padded=boundaries)
    # Ring attention needs CANN's kernels. This reads the boundaries as it does, in place of running it.
    dot_product_attention.ringattn_context_parallel = lambda *inputs: (inputs[-1].cu_seqlens_q_padded // 2).tolist()
    for name in list(vars(dot_product_attention)):
        if name == 'parallel_state' or name.startswith('get_'):
            setattr(dot_product_attention, name, mock.Mock(return_value=None))
    config = mock.Mock(context_parallel_size=2, context_parallel_algo='megatron_cp_algo', tp_2d=False)
    tokens = torch.zeros(8, 2, 4)
    reads = record_npu_reads()
    forward = dot_product_attention.CPDotProductAttentionImpl.forward
    local_boundaries = forward(mock.Mock(config=config), tokens, tokens, tokens, None, packed_seq_params=packed)
    return reads.total(), local_boundaries


@pytest.mark.long
def test_mindspeed_reads_no_boundary_under_context_parallelism(mindspeed):
    call = partial(in_process, call_mindspeed_attention_for_context_parallelism, import_path=mindspeed)
    assert call(env=OFF) == (3, [0, 2, 6, 8])
    assert call() == (0, [0, 2, 6, 8])


def on_device(values, device):
    """Return boundaries on the device, with the note that varlen-check leaves."""
    import torch

    host_copy = torch.tensor(values, dtype=torch.int32)
    boundaries = host_copy.to(device, copy=True)
    run_state.note_on(boundaries).host_copy = host_copy
    return boundaries


def upstream_calls(device):
    """Return upstream's functions that read the boundaries, by name, each bound to its inputs on the device."""
    import swift.megatron  # noqa: F401
    import torch
    from mcore_bridge.model.modules import gated_delta_net
    from mcore_bridge.utils import roll_tensor
    from megatron.core.packed_seq_params import PackedSeqParams

    boundaries = on_device(BOUNDARIES, device)
    packed = PackedSeqParams(qkv_format='thd', cu_seqlens_q=boundaries, cu_seqlens_kv=boundaries)
    tokens = torch.arange(16).to(device)
    return {
        'check': lambda: gated_delta_net.GatedDeltaNet._resolve_cu_seqlens(None, boundaries, 16),
        'roll': lambda: roll_tensor(tokens, packed_seq_params=packed)[0],
    }


def call_on_the_npu():
    """Return each function's result, and how often it has read the device."""
    import torch

    torch.npu.set_device(3)
    calls = upstream_calls('npu:3')
    reads = record_npu_reads()
    outcomes = {}
    for name, call in calls.items():
        reads.clear()
        result = call()
        count = reads.total()
        outcomes[name] = SimpleNamespace(reads=count, device=result.device.type, values=result.tolist())
    return outcomes


@checks_boundaries
def test_the_same_results_without_reading_the_device():
    unpatched = in_process(call_on_the_npu, **on_npu(OFF))
    patched = in_process(call_on_the_npu, **on_npu())
    assert unpatched['check'].reads == 2
    assert unpatched['roll'].reads == 4 * 3
    for name, outcome in patched.items():
        assert outcome.reads == 0
        assert outcome.device == 'npu'
        assert outcome.values == unpatched[name].values


def resolve_unusual_boundaries():
    """Return what the layer makes of boundaries without their zero, of too few tokens, and without a host copy."""
    import swift.megatron  # noqa: F401
    import torch
    from mcore_bridge.model.modules.gated_delta_net import GatedDeltaNet

    resolve = GatedDeltaNet._resolve_cu_seqlens
    without_zero = resolve(None, on_device([4, 16], 'cpu'), 16)
    too_short = resolve(None, on_device([0, 4], 'cpu'), 16)
    unknown = resolve(torch.tensor([0, 8, 16]), on_device([0, 7, 16], 'cpu'), 16)
    return without_zero.tolist(), too_short, unknown.tolist()


@checks_boundaries
def test_upstream_still_corrects_and_refuses_boundaries():
    assert in_process(resolve_unusual_boundaries) == ([0, 4, 16], None, [0, 8, 16])


def read_as_upstream_does():
    """Return the reads from the device for plain and for host-backed boundaries, and check that the values agree."""
    import swift.megatron  # noqa: F401
    import torch
    from mcore_bridge.model.modules.gated_delta_net import _unpack_sequence

    from swift_guard.speed.host_boundaries import backed_by_host

    torch.npu.set_device(3)
    plain = on_device(BOUNDARIES, 'npu:3')
    shard = torch.arange(8).to('npu:3')
    reads = record_npu_reads()
    counts = []
    for boundaries in (plain, backed_by_host(plain)):
        reads.clear()
        assert [len(part) for part in _unpack_sequence(shard, boundaries // 2, dim=0)] == [2, 4, 2]
        assert boundaries.tolist() == BOUNDARIES  # MindSpeed's attention
        assert (boundaries // 2).tolist() == [0, 2, 6, 8]  # its ring attention
        assert boundaries.reshape(-1).tolist() == BOUNDARIES  # its convolution
        assert boundaries.detach().cpu().tolist() == BOUNDARIES  # its gated delta rule
        counts.append(reads.total())

        lengths = boundaries[1:] - boundaries[:-1]
        assert type(lengths) is torch.Tensor
        assert lengths.device == plain.device
        assert boundaries.data_ptr() == plain.data_ptr()
    return counts


@pytest.mark.skipif(not names.exists(f'{GATED_DELTA}:_unpack_sequence'), reason='This mcore-bridge has no such split.')
def test_host_backed_boundaries_answer_each_kind_of_read():
    assert in_process(read_as_upstream_does, **on_npu()) == [6 + 4, 0]


def is_freed_with_the_batch():
    from swift_guard.speed.host_boundaries import backed_by_host

    plain = on_device(BOUNDARIES, 'cpu')
    backed = weakref.ref(backed_by_host(plain))
    assert backed_by_host(plain) is backed()
    del plain
    gc.collect()
    return backed() is None


def test_host_backed_boundaries_last_as_long_as_the_batch():
    assert in_process(is_freed_with_the_batch)


def run_fla_in_three_layers(path):
    """Return how often the real fla prepares its chunk indices, for which it reads the device."""
    import swift.megatron  # noqa: F401
    import torch
    from mcore_bridge.model.modules.gated_delta_net import GatedDeltaNet

    from swift_guard.speed.host_boundaries import backed_by_host

    fla = fla_node.load(path)
    from fla.ops.utils import index

    boundaries = on_device(BOUNDARIES, 'cpu')
    convolve = {'x': torch.randn(1, 16, 8), 'weight': torch.randn(8, 4), 'activation': 'silu'}
    delta_inputs = [*torch.randn(3, 1, 16, 1, 16), -torch.rand(1, 16, 1), torch.rand(1, 16, 1)]
    prepare = index._segmented_arange
    preparations = []
    index._segmented_arange = lambda counts: preparations.append(counts) or prepare(counts)
    for _ in range(3):
        resolved = GatedDeltaNet._resolve_cu_seqlens(None, boundaries, 16)
        convolved = fla['causal_conv1d'](**convolve, cu_seqlens=resolved)[0]
    count = len(preparations)

    backed = backed_by_host(boundaries)
    assert torch.equal(fla['causal_conv1d'](**convolve, cu_seqlens=backed)[0], convolved)
    outputs = [fla['chunk_gated_delta_rule'](*delta_inputs, cu_seqlens=each)[0] for each in (boundaries, backed)]
    assert torch.equal(*outputs)
    return count


@checks_boundaries
@pytest.mark.parametrize('release', [long(fla_node.OLD_FLA), long(fla_node.NEW_FLA)])
def test_fla_prepares_its_indices_once_for_all_layers(hopper, release):
    path = fla_node.folder(release)
    assert in_process(run_fla_in_three_layers, path, import_path=hopper(NEW_TE), env=OFF) == 3
    assert in_process(run_fla_in_three_layers, path, import_path=hopper(NEW_TE)) == 1


def calls_that_sync_the_gpu():
    import torch

    calls = upstream_calls('cuda')
    torch.cuda.set_sync_debug_mode('error')
    syncing = []
    for name, call in calls.items():
        try:
            call()
        except RuntimeError as error:
            assert 'synchronizing' in str(error)
            syncing.append(name)
    torch.cuda.set_sync_debug_mode('default')
    return syncing


@pytest.mark.accelerator
@checks_boundaries
def test_on_a_gpu_no_call_syncs():
    assert in_process(calls_that_sync_the_gpu, env={**ON_GPU, **OFF}) == ['check', 'roll']
    assert in_process(calls_that_sync_the_gpu, env=ON_GPU) == []
