"""Work out, from a job's flags alone, the learning rate that they ask for at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from swift_guard.upstream import Flags

# Each style of decay -> how much of the way from --min_lr to --lr is left, at a progress between 0 and 1.
_SHAPES: dict[str, Callable[[float], float]] = {
    'linear': lambda progress: 1 - progress,
    'cosine': lambda progress: math.cos(progress * math.pi / 2) ** 2,
    'exponential': lambda progress: 2 ** (1 - progress) - 1,
    'minus_sqrt': lambda progress: 1 - math.sqrt(progress),
}


@dataclass(frozen=True)
class RateCurve:
    """The learning rates of a job with these flags and this number of steps."""

    flags: Flags
    length: int

    @property
    def floor(self) -> float:
        return self.flags.get('min_lr') or 0

    @property
    def decay_end(self) -> int:
        return self.flags.get('lr_decay_iters') or self.length

    @property
    def warmup_end(self) -> float:
        fraction = self.flags.get('lr_warmup_fraction')
        if fraction is None:
            return self.flags.get('lr_warmup_iters') or 0
        return fraction * self.decay_end

    def after(self, step: float) -> float:
        """Return the rate after this many steps. The log shows it with that step, and the next step uses it."""
        peak = self.flags['lr']
        style = self.flags.get('lr_decay_style') or 'cosine'
        if step < self.warmup_end:
            start = self.flags.get('lr_warmup_init') or 0
            return _between(start, peak, step / self.warmup_end)
        if style == 'constant' or step == self.warmup_end:
            return peak
        if step > self.decay_end:
            return self.floor
        if style == 'inverse-square-root':
            # Megatron counts in samples, and takes one sample as the warm-up of a job that has none.
            warmup = self.warmup_end or 1 / self.flags['global_batch_size']
            return max(self.floor, peak * math.sqrt(warmup / step))

        decay_start = self.warmup_end
        if style == 'WSD':
            decay_start = self.decay_end - self.flags['lr_wsd_decay_iters']
            style = self.flags['lr_wsd_decay_style']
        if step <= decay_start:
            return peak
        progress = (step - decay_start) / (self.decay_end - decay_start)
        return _between(self.floor, peak, _SHAPES[style](progress))


def _between(low: float, high: float, share: float) -> float:
    return low * (1 - share) + high * share


def stated_length(flags: Flags) -> int | None:
    """Return the job's number of steps, or None if upstream derives that number from the size of the dataset."""
    if flags.get('num_train_epochs') is not None and not flags.get('streaming'):
        return None
    return flags.get('train_iters')
