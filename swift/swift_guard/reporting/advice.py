"""The changes that would save most. Each figure is the most that its change can save, and they overlap."""

from swift_guard.reporting import starts
from swift_guard.reporting.records import number
from swift_guard.upstream import Json

LISTED, WORTH_LISTING = 3, 0.002  # of the wall time


def best(found: Json, facts: Json, preparing: float, lost_to_lengths: float) -> list[Json]:
    time, steps, balanced = found['time'], found['time'][starts.STEPS], facts.get('balanced')
    unsupervised = 1 - found['supervised_share'] if found['supervised_share'] is not None else 0
    uneven = 1 - (1 - lost_to_lengths) * (1 - (found['padding_share'] or 0))
    candidates = {
        'Wait less for batches: raise --dataloader_num_workers, or move the data to faster storage.': time[starts.DATA]
        - preparing,
        'Prepare the data before the job has its devices, with `swift-guard data`.': preparing,
        'Save in the background with --async_save true, or raise --save_steps.': time[starts.SAVES],
        'Evaluate less: raise --eval_steps, or lower --eval_iters.': time[starts.EVALUATION],
        'Lose less in a failure: lower --save_steps, and let the scheduler send SIGTERM before it kills.': time[
            starts.LOST
        ],
        'Restart at once, with SWIFT_GUARD_RESUME=auto and PET_MAX_RESTARTS or a requeue.': time[starts.DOWN],
        'Spend less on padding and uneven lengths, with SWIFT_GUARD_BALANCE=1.': 0 if balanced else steps * uneven,
        'Compute logits only for supervised tokens, with SWIFT_GUARD_LEAN_HEAD=1.': steps
        * (number(facts.get('head_share')) or 0)
        * max(0, 1 - 4 / 3 * (1 - unsupervised)),  # it has four products for stock's three
    }
    for slow in sorted(found['slow_ranks'], key=lambda each: each['factor'])[-1:]:  # the slowest sets the pace
        candidates[f'{slow["message"]} {slow["remedy"]}'] = steps * (1 - 1 / max(1, slow['factor']))
    ranked = sorted(candidates.items(), key=lambda each: -each[1])[:LISTED]
    least = WORTH_LISTING * found['wall_seconds']
    return [{'change': change, 'saves_seconds': round(seconds, 1)} for change, seconds in ranked if seconds > least]
