"""While policy and reference are the same model, every reward is 0 and DPO's loss is ln 2."""

import math

from swift_guard.upstream import Json

# Wide enough for the rounding of bf16 kernels on long sequences.
REWARD_TOLERANCE = 0.05
LOSS_TOLERANCE = 0.02


def _mean(metrics: list[Json], name: str) -> float:
    """DPO reports means, and KTO [sum, count] pairs."""
    pairs = [[*metric[name].flatten().tolist(), 1][:2] for metric in metrics]
    return sum(total for total, _ in pairs) / max(1, sum(count for _, count in pairs))


def disagreement(metrics: list[Json], plain_dpo_loss: bool) -> str | None:
    """From the first step's metrics, one for each micro-batch."""
    loss, chosen, rejected = (_mean(metrics, name) for name in ('loss', 'rewards/chosen', 'rewards/rejected'))
    wrong_loss = plain_dpo_loss and abs(loss - math.log(2)) > LOSS_TOLERANCE
    if not wrong_loss and max(abs(chosen), abs(rejected)) <= REWARD_TOLERANCE:
        return None
    expected = ', not ln 2 = 0.6931' if plain_dpo_loss else ''
    return f'the first loss is {loss:.4f}{expected}, and the rewards are {chosen:.3f} and {rejected:.3f}, not 0'
