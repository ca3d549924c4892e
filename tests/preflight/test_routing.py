"""A replayed router returns the scores that the reference run recorded for the same token."""

from types import SimpleNamespace

import torch

from swift_guard.preflight.rehearsal import routing


class Router(torch.nn.Module):
    """Has the two attributes by which `routing` recognises Megatron's routers."""

    routing = None

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def gating(self, tokens):
        return tokens @ self.weight


def test_tokens_that_are_nearly_the_same_each_get_their_own_scores(tmp_path):
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 8, generator=random)
    tokens = torch.randn(64, generator=random) + 1e-4 * torch.randn(100, 64, generator=random)
    first = Router(weight)
    second = Router(weight * (1 + 1e-5))
    path = tmp_path / 'routes.npy'

    save = routing.record(SimpleNamespace(unwrapped_models=[first]), path)
    recorded = first.gating(tokens)
    save()
    routing.replay(SimpleNamespace(unwrapped_models=[second]), path, tolerance=1e-3)
    assert torch.equal(second.gating(tokens), recorded)
