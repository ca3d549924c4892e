"""Decide whether a wrong gradient norm changes a job's weights, or only its log.

The norm is used only for clipping. So it does no harm with `--clip_grad 0`, or while it stays below that threshold.
Each of the three patches for the norm declares both outcomes, and asks this module which one applies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from swift_guard.audit.facts import JobFacts

_DEFAULT_THRESHOLD = 1.0  # of --clip_grad
_MARGIN_FOR_UNSEEN_STEPS = 2  # a step that is not logged is assumed to stay below this multiple
_QUOTED_STEPS = 10


@dataclass(frozen=True)
class WrongNorm:
    """One fault of the gradient norm."""

    patch: str
    find_cause: Callable[[JobFacts], str | None]  # says why the job's norm is wrong, if it is
    is_too_low: bool

    def in_clipping(self, job: JobFacts) -> str | None:
        """Return the evidence if the job's norm is wrong, and that can change how its gradients are clipped."""
        cause = self.find_cause(job)
        if cause is None or self._why_never_clipped(job):
            return None
        norms = _logged_norms(job)
        if not norms:
            return f'{cause} It clips at {_threshold(job):g}.'
        return f'{cause} It clips at {_threshold(job):g}, and has logged a norm of {max(norms.values()):.3g}.'

    def only_in_log(self, job: JobFacts) -> str | None:
        """Return the evidence if the job's norm is wrong, but its gradients are not clipped with either norm."""
        cause = self.find_cause(job)
        if cause is None:
            return None
        reason = self._why_never_clipped(job)
        if reason is None:
            return None
        return f'{cause} {reason}'

    def _why_never_clipped(self, job: JobFacts) -> str | None:
        threshold = _threshold(job)
        if threshold <= 0:
            return f'Clipping is off (--clip_grad {threshold:g}).'
        if not job.outputs.has_short_log:  # a spike in the part that is not read may have been clipped
            return None
        norms = _logged_norms(job)
        if not norms or job.had_on(self.patch):  # a patched job does not log the norms that it was spared
            return None

        largest = max(norms.values())
        bound = largest
        if self.is_too_low:
            bound *= math.sqrt(job.tp)  # at worst, the sum of squares has only one of TP similar parts
        if len(norms) < job.outputs.last_steps[-1].step:
            bound *= _MARGIN_FOR_UNSEEN_STEPS
        if bound >= threshold:
            return None
        return f'The largest of {len(norms)} logged norms is {largest:.3g}, safely below --clip_grad {threshold:g}.'


def _threshold(job: JobFacts) -> float:
    if job['clip_grad'] is None:
        return _DEFAULT_THRESHOLD
    return job['clip_grad']


def _logged_norms(job: JobFacts) -> dict[int, float]:
    """Return the gradient norms by step: all of a short log's, and a few of the last ones of a long log."""
    steps = job.outputs.last_steps
    if not job.outputs.has_short_log:
        steps = steps[-_QUOTED_STEPS:]
    norms: dict[int, float] = {}
    for logged in steps:
        norm = logged.number('grad_norm')
        if norm is not None:
            norms[logged.step] = max(norm, norms.get(logged.step, 0))
    return norms
