"""Chunked cross-entropy equals torch's cross-entropy, and never waits for the device."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from swift_guard.speed.lean_head import cross_entropy


@pytest.fixture(params=['cpu', pytest.param('cuda', marks=pytest.mark.accelerator)])
def inputs(request, monkeypatch):
    """Yield hidden states, a weight and labels. The vocabulary makes four blocks, of which the last is short."""
    torch.manual_seed(0)
    for name in ('CPU_BLOCK', 'ACCELERATOR_BLOCK'):
        monkeypatch.setattr(cross_entropy, name, 1)
    with torch.device(request.param):
        labels = torch.randint(1000, (40,)).masked_fill(torch.arange(40) % 2 == 0, -100)
        yield torch.randn(40, 16, requires_grad=True), (3 * torch.randn(1000, 16)).requires_grad_(), labels


@pytest.mark.parametrize('max_supervised', [20, 27, 400])
def test_losses_and_gradients_equal_torchs_cross_entropy(inputs, max_supervised):
    hidden, weight, labels = inputs
    labels[1] = (hidden[1] @ weight.T).argmax()
    actual, correct = cross_entropy.token_losses(hidden, weight, labels, max_supervised, None)
    expected = F.cross_entropy(hidden @ weight.T, labels, reduction='none')
    assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    scales = torch.rand(40)
    actual_gradients = torch.autograd.grad(actual, (hidden, weight), scales)
    expected_gradients = torch.autograd.grad(expected, (hidden, weight), scales)
    assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)
    assert_close(correct[1::2], ((hidden @ weight.T).argmax(1) == labels)[1::2])


def test_no_supervised_token_gives_zero_gradients(inputs):
    hidden, weight, labels = inputs
    losses, _ = cross_entropy.token_losses(hidden, weight, labels.fill_(-100), 0, None)
    hidden_grad, weight_grad = torch.autograd.grad(losses.sum(), (hidden, weight))
    assert not losses.any()
    assert not hidden_grad.any()
    assert not weight_grad.any()


def test_the_loss_reads_no_value_from_the_device():
    """A meta tensor has no values, so any read would raise."""
    with torch.device('meta'):
        hidden = torch.empty(40, 16, requires_grad=True)
        weight = torch.empty(1000, 16, requires_grad=True)
        losses, _ = cross_entropy.token_losses(hidden, weight, torch.empty(40, dtype=torch.long), 20, None)
    assert torch.autograd.grad(losses.sum(), weight)[0].shape == weight.shape


@pytest.mark.accelerator
def test_the_loss_never_waits_for_the_gpu():
    with torch.device('cuda'):
        hidden = torch.randn(4096, 64, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.randn(100_000, 64, dtype=torch.bfloat16, requires_grad=True)
        labels = torch.randint(100_000, (4096,))
    torch.cuda.set_sync_debug_mode('error')
    try:
        cross_entropy.token_losses(hidden, weight, labels, 4096, None)[0].sum().backward()
        with pytest.raises(RuntimeError, match='synchroniz'):
            labels[0].item()
    finally:
        torch.cuda.set_sync_debug_mode('default')
