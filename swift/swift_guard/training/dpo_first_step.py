"""Check the first step of DPO or KTO against the values that it must have.

A reward is beta * (the policy's log-probability - the reference's log-probability). Before the first update the policy
equals the reference, so every reward is 0. DPO's default loss is then -log(sigmoid(0)) = ln 2.
"""

import math

from swift_guard.upstream import Json

# Absolute differences. Both are wide enough for the rounding of bf16 kernels on long sequences.
REWARD_TOLERANCE = 0.05
LOSS_TOLERANCE = 0.02


def _mean(metrics: list[Json], name: str) -> float:
    """Return the mean of one metric over the micro-batches."""
    total = 0.0
    count = 0.0
    for micro_batch in metrics:
        values = micro_batch[name].flatten().tolist()
        total += values[0]
        # DPO reports a single mean, and KTO reports a [sum, count] pair.
        count += values[1] if len(values) > 1 else 1
    return total / max(1, count)


def describe_mismatch(metrics: list[Json], plain_dpo_loss: bool) -> str | None:
    """Describe how the first step differs from the expected values. Return None if it does not differ.

    `metrics` has one entry per micro-batch. `plain_dpo_loss` says that the job's loss is one that starts at ln 2.
    """
    loss = _mean(metrics, 'loss')
    chosen = _mean(metrics, 'rewards/chosen')
    rejected = _mean(metrics, 'rewards/rejected')
    return describe_wrong_values(loss, chosen, rejected, plain_dpo_loss)


def describe_wrong_values(loss: float, chosen: float, rejected: float, plain_dpo_loss: bool) -> str | None:
    """Describe the first step's loss and its two mean rewards if they are wrong, and otherwise return None."""
    loss_is_wrong = plain_dpo_loss and abs(loss - math.log(2)) > LOSS_TOLERANCE
    rewards_are_zero = max(abs(chosen), abs(rejected)) <= REWARD_TOLERANCE
    if rewards_are_zero and not loss_is_wrong:
        return None

    expected = ' (expected ln 2 = 0.6931)' if plain_dpo_loss else ''
    return (
        f'the first loss is {loss:.4f}{expected}, and the rewards of the chosen and the rejected responses are '
        f'{chosen:.3f} and {rejected:.3f} (expected 0)'
    )
