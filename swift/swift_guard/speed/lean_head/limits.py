"""Tell from a job's flags whether chunked cross-entropy acts in it.

Each reason completes the sentence "SWIFT_GUARD_LEAN_HEAD has no effect: ...".
"""

from swift_guard import settings
from swift_guard.upstream import ROLLOUT_METHODS, Arguments

NEEDS_LOGITS = 'this training method needs the logits, and not only the loss'


def obstacle(args: Arguments) -> str | None:
    """Return why a job with these flags and settings runs without chunked cross-entropy, or None."""
    if args.task_type != 'causal_lm':
        return f'with --task_type {args.task_type}, the model computes no logits over the vocabulary'
    if args.rlhf_type in ROLLOUT_METHODS:
        return NEEDS_LOGITS
    # The chunked loss computes four matrix products in place of three, so only unsupervised tokens make it faster.
    # Pre-training has --loss_scale all by default. Upstream may append a modifier, as in `all+ignore_empty_think`.
    supervises_every_token = str(args.loss_scale).partition('+')[0] == 'all'
    if supervises_every_token and settings.LEAN_HEAD.is_implied():
        return (
            'every token is supervised, so it would save memory but probably cost time. '
            f'{settings.LEAN_HEAD.name}=1 turns it on'
        )
    return None
