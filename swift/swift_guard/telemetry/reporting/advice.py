"""The changes that would save most time. Each figure is the most that its change can save, and the figures overlap.

A change is listed only if the job has not made it yet, and if it would have an effect with the job's other flags.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from swift_guard import settings
from swift_guard.telemetry.reporting import starts
from swift_guard.telemetry.reporting.command import Command
from swift_guard.telemetry.reporting.records import number
from swift_guard.telemetry.reporting.starts import Start
from swift_guard.upstream import Json

LISTED = 3
WORTH_LISTING = 0.002  # of the wall time
# A launch that follows a failure sooner than this was started by torchrun or a scheduler.
PROMPT_RESTART_SECONDS = 60
# Chunked cross-entropy computes four matrix products where unpatched ms-swift computes three.
_CHUNKED_COST = 4 / 3


class Change(NamedTuple):
    text: str
    seconds: float


def _data(found: Json, job: list[Start], command: Command) -> Iterator[Change]:
    waiting = found['time'][starts.DATA] - sum(start.preparing for start in job)
    yield Change('Wait less for batches: raise --dataloader_num_workers, or move the data to faster storage.', waiting)
    if command.flags.get('streaming') or command.flags.get('cached_dataset') or command.lacked('dataset-cache'):
        return
    # Later launches found the first one's work in the cache.
    preparing = min(job[0].preparing, found['time'][starts.DATA])
    yield Change('Prepare the data before the job has its devices, with `swift-guard data`.', preparing)


def _can_save_in_the_background(flags: Json) -> bool:
    if flags.get('async_save') is not False:
        return False
    # Upstream refuses it with either of these flags.
    if flags.get('save_total_limit') or flags.get('use_megatron_fsdp'):
        return False
    # Safetensors are always written in the foreground, and such a checkpoint holds nothing else.
    return not (flags.get('save_safetensors') and flags.get('no_save_optim'))


def _all_but_the_last(seconds: float, count: int) -> float:
    """Return the share of the time that is avoidable: a job always saves and evaluates at its end."""
    return seconds * (count - 1) / count if count else 0


def _saves(found: Json, job: list[Start], command: Command, repeated_work: float) -> Iterator[Change]:
    """Advise on the save interval in one direction only: against saving, or against lost work, whichever cost more."""
    by_epoch = command.flags.get('save_strategy') == 'epoch'
    saving = _all_but_the_last(found['time'][starts.SAVES], sum(len(start.saves) for start in job))
    save_more_often = repeated_work > saving and command.flags.get('save_steps') != 1
    if save_more_often:
        how = 'pass --save_strategy steps and a low --save_steps' if by_epoch else 'lower --save_steps'
        yield Change(f'Lose less work in a failure: {how}.', repeated_work)
    ways = []
    if _can_save_in_the_background(command.flags):
        ways.append('pass --async_save true')
    if saving > repeated_work:
        ways.append('pass --save_strategy steps and a high --save_steps' if by_epoch else 'raise --save_steps')
    if ways:
        yield Change(f'Spend less time on saves: {", or ".join(ways)}.', saving)


def _evaluation(found: Json, job: list[Start], command: Command) -> Iterator[Change]:
    seconds = found['time'][starts.EVALUATION]
    count = sum(part == starts.EVALUATION for start in job for _, part, _ in start.spent)
    ways = []
    if count > 1 and command.flags.get('save_strategy') != 'epoch':  # which replaces --eval_steps
        ways.append('raise --eval_steps')
    if command.flags.get('eval_iters') == 1:
        seconds = _all_but_the_last(seconds, count)
    else:
        ways.append('set a lower --eval_iters')
    if ways:
        yield Change(f'Evaluate less: {", or ".join(ways)}.', seconds)


def _restarts(job: list[Start], command: Command) -> Iterator[Change]:
    waiting = 0.0
    for start, following in itertools.pairwise(job):
        if start.began and following.began and start.outcome != 'finished':
            gap = following.began - start.ended
            waiting += gap if gap > PROMPT_RESTART_SECONDS else 0
    if command.setting(settings.RESUME) == 'auto':
        yield Change('Launch a job that has ended early again sooner, as it resumes by itself.', waiting)
    else:
        yield Change('Restart at once, with SWIFT_GUARD_RESUME=auto and PET_MAX_RESTARTS or a requeue.', waiting)


def _can_be_balanced(facts: Json, command: Command) -> bool:
    flags = command.flags
    if facts.get('balanced') or command.setting(settings.BALANCE) or flags.get('packing') or flags.get('streaming'):
        return False
    if flags.get('tp_comm_overlap'):
        return False
    return flags.get('rlhf_type') in (None, 'dpo') and flags.get('task_type') in (None, 'causal_lm')


def _steps(found: Json, facts: Json, command: Command, lost_to_lengths: float) -> Iterator[Change]:
    seconds = found['time'][starts.STEPS]
    if _can_be_balanced(facts, command):
        useful = (1 - lost_to_lengths) * (1 - (found['padding_share'] or 0))
        yield Change('Spend less on padding and uneven lengths, with SWIFT_GUARD_BALANCE=1.', seconds * (1 - useful))
    has_logits = command.flags.get('task_type') in (None, 'causal_lm')
    if has_logits and found['supervised_share'] is not None and not command.setting(settings.LEAN_HEAD):
        in_the_head = seconds * (number(facts.get('head_share')) or 0)
        saved = in_the_head * (1 - _CHUNKED_COST * found['supervised_share'])
        yield Change('Compute logits only for supervised tokens, with SWIFT_GUARD_LEAN_HEAD=1.', saved)


def _slowest_rank(found: Json, facts: Json, command: Command) -> Iterator[Change]:
    if not found['slow_ranks']:
        return
    slowest = max(found['slow_ranks'], key=lambda each: each['factor'])
    remedy = slowest['remedy']
    if slowest['cause'] == 'lengths' and not _can_be_balanced(facts, command):
        if command.flags.get('packing') or facts.get('balanced'):
            return
        remedy = 'Shuffle the data.'
    seconds = found['time'][starts.STEPS] * (1 - 1 / max(1, slowest['factor']))
    yield Change(f'{slowest["message"]} {remedy}', seconds)


def best(found: Json, job: list[Start], facts: Json, *, repeated_work: float, lost_to_lengths: float) -> list[Json]:
    """Return the changes that would save most.

    `facts` are from the timeline of the last launch that trained. `repeated_work` is the seconds of training that
    failures threw away, and `lost_to_lengths` the share of a step in which replicas wait for the longest one.
    """
    command = job[-1].command
    changes = [
        *_data(found, job, command),
        *_saves(found, job, command, repeated_work),
        *_evaluation(found, job, command),
        *_restarts(job, command),
        *_steps(found, facts, command, lost_to_lengths),
        *_slowest_rank(found, facts, command),
    ]
    changes.sort(key=lambda change: -change.seconds)
    least = WORTH_LISTING * found['wall_seconds']
    listed = [change for change in changes[:LISTED] if change.seconds > least]
    return [{'change': change.text, 'saves_seconds': round(change.seconds, 1)} for change in listed]
