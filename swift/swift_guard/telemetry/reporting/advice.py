"""Choose the changes that would save the most time.

Each estimate is the most that its change can save, and the estimates overlap. A change is listed only if the job has
not made it yet, and if it would have an effect with the job's other flags.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from swift_guard import settings
from swift_guard.run.step_log import as_number
from swift_guard.telemetry.reporting import launches
from swift_guard.telemetry.reporting.command import Command
from swift_guard.telemetry.reporting.launches import Launch
from swift_guard.upstream import Json

MAX_CHANGES = 3
MIN_SAVING = 0.002  # as a fraction of the wall time
# A launch that follows a failure sooner than this was started by torchrun or a scheduler.
PROMPT_RESTART_SECONDS = 60
# Chunked cross-entropy computes four matrix products where unpatched ms-swift computes three.
_CHUNKED_COST = 4 / 3


class Change(NamedTuple):
    """One piece of advice, and the most time that it can save."""

    text: str
    seconds: float


def _data_changes(summary: Json, job: list[Launch], command: Command) -> Iterator[Change]:
    """Advise on waiting for batches, and on preparing the data."""
    data_seconds = summary['time'][launches.DATA]
    waiting = data_seconds - sum(launch.data_preparation_seconds for launch in job)
    yield Change('Wait less for batches: raise --dataloader_num_workers, or move the data to faster storage.', waiting)
    if command.flags.get('streaming') or command.flags.get('cached_dataset') or command.had_patch_off('dataset-cache'):
        return
    # Only the first launch counts, because later launches found its work in the cache.
    preparing = min(job[0].data_preparation_seconds, data_seconds)
    yield Change('Prepare the data before the job occupies its devices: run `swift-guard data` first.', preparing)


def _can_turn_on_async_save(command: Command) -> bool:
    """Return whether --async_save is off, and would help if it were on."""
    flags = command.flags
    if flags.get('async_save') is not False:
        return False
    # The flag is refused with FSDP, and with a megatron-core that cannot save in the background.
    if flags.get('use_megatron_fsdp') or command.had_patch_on('async-save-module'):
        return False
    if flags.get('save_total_limit') and not command.had_patch_on('background-saves'):  # Upstream refuses this too.
        return False
    saves_only_safetensors = flags.get('save_safetensors') and flags.get('no_save_optim')
    return not saves_only_safetensors or _can_write_safetensors_in_background(command)


def _can_write_safetensors_in_background(command: Command) -> bool:
    """Return whether --async_save would cover the safetensors, which unpatched ms-swift writes in the foreground."""
    if not command.had_patch_on('background-saves') or command.flags.get('bridge_backend') == 'megatron-bridge':
        return False
    # The patch stays in the foreground for a callback that may read a checkpoint. Its name does not tell if it does.
    return not command.has_own_callbacks()


def _without_the_final_one(seconds: float, count: int) -> float:
    """Return the avoidable part of the time of `count` saves or evaluations. A job always has one at its end."""
    if not count:
        return 0
    return seconds * (count - 1) / count


def _save_changes(summary: Json, job: list[Launch], command: Command, repeated_work: float) -> Iterator[Change]:
    """Advise more saves if lost work took more time than saving, and fewer if it took less. Advise --async_save too."""
    if command.flags.get('save_strategy') == 'epoch':
        save_more_often = 'pass --save_strategy steps and a low --save_steps'
        save_less_often = 'pass --save_strategy steps and a high --save_steps'
    else:
        save_more_often = 'lower --save_steps'
        save_less_often = 'raise --save_steps'

    save_count = sum(len(launch.saves) for launch in job)
    saving = _without_the_final_one(summary['time'][launches.SAVES], save_count)
    if repeated_work > saving and command.flags.get('save_steps') != 1:
        yield Change(f'Lose less work in a failure: {save_more_often}.', repeated_work)

    remedies = []
    if _can_turn_on_async_save(command):
        remedies.append('pass --async_save true')
    if saving > repeated_work:
        remedies.append(save_less_often)
    if remedies:
        yield Change(f'Spend less time on saves: {", or ".join(remedies)}.', saving)


def _merge_changes(summary: Json, job: list[Launch], command: Command) -> Iterator[Change]:
    """Advise leaving out the merged copy in the saves of a LoRA job that were neither the last nor the best so far."""
    if command.setting(settings.MERGE) == 'last-and-best' or command.flags.get('merge_lora') is False:
        return
    # These saves would still write their adapters, so the real saving is a little smaller.
    seconds = sum(launch.avoidable_merge_seconds for launch in job)
    yield Change(
        'Write the merged model only for the last and the best checkpoint: set SWIFT_GUARD_MERGE=last-and-best.',
        min(seconds, summary['time'][launches.SAVES]),
    )


def _evaluation_changes(summary: Json, job: list[Launch], command: Command) -> Iterator[Change]:
    """Advise fewer or shorter evaluations."""
    count = 0
    for launch in job:
        count += sum(1 for interval in launch.intervals if interval.part == launches.EVALUATION)

    seconds = summary['time'][launches.EVALUATION]
    remedies = []
    # With `--save_strategy epoch`, upstream overwrites --eval_steps.
    if count > 1 and command.flags.get('save_strategy') != 'epoch':
        remedies.append('raise --eval_steps')
    if command.flags.get('eval_iters') == 1:  # an evaluation cannot get any shorter
        seconds = _without_the_final_one(seconds, count)
    else:
        remedies.append('set a lower --eval_iters')
    if remedies:
        yield Change(f'Evaluate less: {", or ".join(remedies)}.', seconds)


def _restart_changes(job: list[Launch], command: Command) -> Iterator[Change]:
    """Advise on the time in which a job that had ended early was not running."""
    waiting = 0.0
    for launch, next_launch in itertools.pairwise(job):
        if launch.began and next_launch.began and launch.outcome != 'finished':
            gap = next_launch.began - launch.ended
            if gap > PROMPT_RESTART_SECONDS:
                waiting += gap
    if command.setting(settings.RESUME) == 'auto':
        yield Change('Launch the job again sooner after an interruption. Automatic resume is already on.', waiting)
    else:
        yield Change(
            'Restart automatically after a failure: set SWIFT_GUARD_RESUME=auto. '
            "Also set torchrun's PET_MAX_RESTARTS, or let the scheduler requeue the job.",
            waiting,
        )


def _can_turn_on_balancing(facts: Json, command: Command) -> bool:
    """Return whether balancing is off, and would apply to this job."""
    flags = command.flags
    if facts.get('balanced') or command.setting(settings.BALANCE):
        return False
    if flags.get('packing') or flags.get('streaming') or flags.get('tp_comm_overlap'):
        return False
    return flags.get('rlhf_type') in (None, 'dpo') and flags.get('task_type') in (None, 'causal_lm')


def _step_changes(summary: Json, facts: Json, command: Command, lost_to_lengths: float) -> Iterator[Change]:
    """Advise the options that make each step faster."""
    seconds = summary['time'][launches.STEPS]
    if _can_turn_on_balancing(facts, command):
        useful_share = (1 - lost_to_lengths) * (1 - (summary['padding_share'] or 0))
        saved = seconds * (1 - useful_share)
        yield Change('Spend less time on padding and uneven sample lengths: set SWIFT_GUARD_BALANCE=1.', saved)

    has_logits = command.flags.get('task_type') in (None, 'causal_lm')
    if has_logits and summary['supervised_share'] is not None and not command.setting(settings.LEAN_HEAD):
        output_layer_seconds = seconds * (as_number(facts.get('head_share')) or 0)
        saved = output_layer_seconds * (1 - _CHUNKED_COST * summary['supervised_share'])
        yield Change('Compute logits only for supervised tokens: set SWIFT_GUARD_LEAN_HEAD=1.', saved)


def _prefix_changes(summary: Json, facts: Json, command: Command, repeated_share: float) -> Iterator[Change]:
    """Advise computing the prompt of each preference pair once."""
    if command.flags.get('rlhf_type') not in ('dpo', 'rm') or command.setting(settings.SHARE_PREFIX):
        return
    if facts.get('can_share_prefixes'):
        # Attention and the output layer still see every token, so the real saving is smaller.
        saved = summary['time'][launches.STEPS] * repeated_share
        yield Change("Compute each pair's prompt only once: set SWIFT_GUARD_SHARE_PREFIX=1.", saved)


def _recomputed_share(command: Command) -> float:
    """Return the largest fraction of a step that full recomputation can take, by counting forward passes."""
    flags = command.flags
    passes = 3  # the forward pass, its recomputation, and the gradients of the activations
    if flags.get('tuner_type') == 'full' and not (flags.get('freeze_llm') or flags.get('freeze_parameters_ratio')):
        passes += 1  # the gradients of the weights
    if flags.get('rlhf_type') == 'dpo' and not command.setting(settings.PRECOMPUTE_REFERENCE):
        passes += 1  # the reference model
    return 1 / passes


def _recomputation_changes(summary: Json, command: Command) -> Iterator[Change]:
    """Advise keeping activations in spare memory, in a job that recomputes entire layers."""
    if command.flags.get('recompute_granularity') != 'full' or command.setting(settings.KEEP_ACTIVATIONS):
        return
    saved = summary['time'][launches.STEPS] * _recomputed_share(command)
    yield Change('If the devices have spare memory, recompute less: set SWIFT_GUARD_KEEP_ACTIVATIONS=auto.', saved)


def _slow_rank_changes(summary: Json, facts: Json, command: Command) -> Iterator[Change]:
    """Advise on the slowest rank, which limits the speed of all ranks."""
    if not summary['slow_ranks']:
        return
    slowest = max(summary['slow_ranks'], key=lambda slow: slow['factor'])
    remedy = slowest['remedy']
    # The recorded remedy for uneven lengths is balancing or packing, which this job may use already or be unable to.
    if slowest['cause'] == 'lengths' and not _can_turn_on_balancing(facts, command):
        if command.flags.get('packing') or facts.get('balanced'):
            return
        remedy = 'Shuffle the training data, so that the long samples do not always go to the same rank.'
    seconds = summary['time'][launches.STEPS] * (1 - 1 / max(1, slowest['factor']))
    yield Change(f'{slowest["message"]} {remedy}', seconds)


def best_changes(
    summary: Json,
    job: list[Launch],
    facts: Json,
    *,
    repeated_work: float,
    lost_to_lengths: float,
    repeated_share: float,
) -> list[Json]:
    """Return the changes that would save the most time, the best one first.

    `facts` are from the timeline of the last launch that trained. `repeated_work` is the seconds of training that
    failures threw away. `lost_to_lengths` is the fraction of a step in which replicas wait for the busiest replica.
    `repeated_share` is the fraction of the tokens that repeat a prefix within their micro-batch.
    """
    command = job[-1].command
    changes = [
        *_data_changes(summary, job, command),
        *_save_changes(summary, job, command, repeated_work),
        *_merge_changes(summary, job, command),
        *_evaluation_changes(summary, job, command),
        *_restart_changes(job, command),
        *_step_changes(summary, facts, command, lost_to_lengths),
        *_prefix_changes(summary, facts, command, repeated_share),
        *_recomputation_changes(summary, command),
        *_slow_rank_changes(summary, facts, command),
    ]
    changes.sort(key=lambda change: -change.seconds)
    min_seconds = MIN_SAVING * summary['wall_seconds']
    listed = [change for change in changes[:MAX_CHANGES] if change.seconds > min_seconds]
    return [{'change': change.text, 'saves_seconds': round(change.seconds, 1)} for change in listed]
