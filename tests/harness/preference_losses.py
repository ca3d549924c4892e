"""The preference losses as their papers state them, for one micro-batch at a time."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import softplus


class Answers(NamedTuple):
    """The summed log-probabilities and the token counts of a micro-batch's chosen or rejected responses."""

    policy: torch.Tensor
    reference: torch.Tensor
    tokens: torch.Tensor

    @property
    def gain(self):
        """The policy's log-probability minus the reference's."""
        return self.policy - self.reference


def _logistic(margin, noise):
    return (1 - noise) * softplus(-margin) + noise * softplus(margin)


def _exo(margin, noise):
    """Return the KL divergence from the model's probabilities of the two orders to the label's probabilities."""
    belief = torch.stack([margin, -margin]).sigmoid()
    return (belief * (belief / torch.tensor([[1 - noise], [noise]])).log()).sum(0)


def _ranked(values):
    return values[values.argsort()]


class PairLoss:
    """The DPO loss that the flags choose. It remembers past rewards, because `bco_pair` uses their running mean."""

    def __init__(self, flags):
        self.kind, self.beta = flags.get('loss_type', 'sigmoid'), flags.get('beta', 0.1)
        self.noise, self._rewards = flags.get('label_smoothing', 0), []

    def __call__(self, good, bad):
        beta, noise = self.beta, self.noise
        up, down = beta * good.gain, beta * bad.gain
        margin, blend = up - down, torch.sigmoid((up - down) / 0.05)
        self._rewards += [*up.tolist(), *down.tolist()]
        baseline = math.fsum(self._rewards) / len(self._rewards)
        losses = {
            'sigmoid': lambda: _logistic(margin, noise),
            'robust': lambda: ((1 - noise) * softplus(-margin) - noise * softplus(margin)) / (1 - 2 * noise),
            'exo_pair': lambda: _exo(margin, noise or 1e-3),
            'hinge': lambda: (1 - margin).clamp(min=0),
            'ipo': lambda: (good.gain / good.tokens - bad.gain / bad.tokens - 0.5 / beta).square(),
            'bco_pair': lambda: softplus(baseline - up) + softplus(down - baseline),
            'sppo_hard': lambda: ((up - 0.5).square() + (down + 0.5).square()) / beta**2,
            'nca_pair': lambda: softplus(-up) + (softplus(up) + softplus(down)) / 2,
            'aot': lambda: _logistic(
                beta * (_ranked(good.policy - bad.policy) - _ranked(good.reference - bad.reference)), noise
            ),
            'aot_unpaired': lambda: _logistic(_ranked(up) - _ranked(down), noise),
            'apo_zero': lambda: torch.sigmoid(-up) + torch.sigmoid(down),
            'apo_down': lambda: torch.sigmoid(up) + torch.sigmoid(-margin),
            'discopop': lambda: torch.lerp(softplus(-margin), torch.exp(-margin), blend),
            'sft': lambda: -good.policy.sum() / good.tokens.sum(),
        }
        return losses[self.kind]().mean()


def unpaired_loss(flags, answers, mismatched, desirable):
    """Return the KTO or unpaired APO loss. Only KTO subtracts the mean gain on responses to other prompts."""
    drift = mismatched.gain.mean().detach().clamp(min=0) if flags['loss_type'] == 'kto' else 0
    return torch.sigmoid(torch.where(desirable, -1, 1) * flags.get('beta', 0.1) * (answers.gain - drift)).mean()
