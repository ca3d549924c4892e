"""The CPU adaptor redirects CUDA to the CPU, and changes nothing unless a setting asks for it."""

import pytest

from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV, in_process, run_ranks


def observe_torch():
    """Ask torch for CUDA in several ways, and return what it gives."""
    import importlib.util

    import torch

    with torch.device('meta'):
        default = torch.empty(1)
    requested = [
        torch.ones(1, device='cuda'),
        torch.zeros(1, device='cuda:3', pin_memory=True),
        torch.ones(1).to(torch.cuda.current_device()).cuda().to(0),
        torch.nn.Linear(1, 1).to(device='cuda').weight,
    ]
    return {
        'available': torch.cuda.is_available(),
        'device_count': torch.cuda.device_count(),
        'devices': {str(tensor.device) for tensor in requested},
        'default': str(default.device),
        'fla': importlib.util.find_spec('fla'),
    }


def test_cuda_is_redirected_to_the_cpu_but_not_reported_as_available():
    expected = {'available': False, 'device_count': 0, 'devices': {'cpu'}, 'default': 'meta', 'fla': None}
    assert in_process(observe_torch) == expected


@pytest.mark.long
def test_the_stack_imports_without_triton():
    result = run_python(
        'import sys; sys.modules["triton"] = None\n'
        'from swift.megatron import megatron_sft_main\n'
        'from mcore_bridge.model.modules.kernels import qsa_block_sparse_attn as kernels\n'
        'kernels.qsa_sparse_attention_from_indices()',
        env=CPU_ENV,
    )
    assert 'The Triton kernel qsa_sparse_attention_from_indices is not supported' in result.stderr


def test_the_kernels_alone_leave_torch_as_it_is():
    result = run_python(
        'import torch; before = torch.empty, torch.Tensor.to, torch.cuda.current_device\n'
        'import megatron.core, transformer_engine.pytorch as te\n'
        'print(te.Linear.__module__, before == (torch.empty, torch.Tensor.to, torch.cuda.current_device))',
        env={'SWIFT_GUARD_KERNELS': 'torch'},
    )
    assert result.stdout.split() == ['swift_guard.portable.kernels.linear', 'True'], result.stderr


def test_nothing_portable_is_imported_unless_asked_for():
    result = run_python('import swift, sys; print(*(name for name in sys.modules if name.startswith("swift_guard")))')
    assert 'swift_guard.activation' in result.stdout
    assert 'portable' not in result.stdout


def graph_after_averaging():
    """Average a tensor that has an autograd graph, and return its value and the last node of the graph."""
    import torch
    import torch.distributed as dist

    dist.init_process_group('gloo')
    metric = torch.ones(1, requires_grad=True) * dist.get_rank()
    dist.all_reduce(metric, dist.ReduceOp.AVG)
    return metric.item(), metric.grad_fn.name()


def test_averaging_with_gloo_does_not_change_the_autograd_graph():
    assert run_ranks(graph_after_averaging, ranks=2).succeeded().results == [(0.5, 'MulBackward0')] * 2
