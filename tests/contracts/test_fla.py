"""The portable gated delta kernels equal the real fla, whose Triton kernels run in Triton's interpreter."""

import pytest

from tests.harness import fla_node, long
from tests.harness.ranks import in_process
from tests.harness.real_te import NEW_TE

CU_SEQLENS = (0, 5, 6, 80)  # one sequence is shorter than the convolution, and one spans two chunks


def worst_errors(path):
    """Return each kernel's largest relative error, over its output and gradients, against the fla in `path`."""
    import torch

    from swift_guard.portable.kernels import gated_delta

    fla = fla_node.load(path)
    torch.manual_seed(0)
    tokens = CU_SEQLENS[-1]
    packed = {'cu_seqlens': torch.tensor(CU_SEQLENS, dtype=torch.int32)}
    per_head = [torch.randn(1, tokens, 2, 16) for _ in range(3)]
    gates = -torch.rand(1, tokens, 2), torch.rand(1, tokens, 2)
    calls = {
        'l2norm': (per_head[:1], {}),
        'causal_conv1d': (
            [torch.randn(1, tokens, 8), torch.randn(8, 4), torch.randn(8)],
            {'activation': 'silu', **packed},
        ),
        'chunk_gated_delta_rule': ([*per_head, *gates], {'use_qk_l2norm_in_kernel': True, **packed}),
    }

    def differentiate(function, inputs, options):
        """Return the output, followed by the gradient of each input."""
        leaves = [x.clone().requires_grad_() for x in inputs]
        if 'activation' in options:  # only the convolution has one, and its inputs are passed by name
            x, weight, bias = leaves
            output = function(x=x, weight=weight, bias=bias, **options)
        else:
            output = function(*leaves, **options)
        if isinstance(output, tuple):
            output = output[0]
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        return output, *torch.autograd.grad(output, leaves, weights)

    errors = {}
    for name, call in calls.items():
        pairs = zip(differentiate(getattr(gated_delta, name), *call), differentiate(fla[name], *call), strict=True)
        errors[name] = max(((a - b).norm() / b.norm()).item() for a, b in pairs)
    return errors


@pytest.mark.parametrize('release', [long(fla_node.OLD_FLA), fla_node.NEW_FLA])
def test_outputs_and_gradients_agree(release, hopper):
    # The simulated H200 node runs Triton kernels in the interpreter.
    errors = in_process(worst_errors, fla_node.folder(release), import_path=hopper(NEW_TE))
    assert max(errors.values()) < 1e-4, errors
