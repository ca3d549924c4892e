"""epoch-ends: save and evaluate at the true end of each epoch.

Upstream: with `--save_strategy epoch`, `MegatronArguments.init_iters` rounds the length of an epoch down to a whole
number of steps. `DefaultFlowCallback.on_step_end` then saves and evaluates at every multiple of that number.

Problem: the rounding error adds up. With epochs of 1.75 steps, the job saves after every step. With longer epochs, each
save comes up to one more step too early.

Fix: count in samples. Save and evaluate after the last step that lies entirely within an epoch, which is also how
upstream chooses the last step of the run. With epochs of 1.75 steps, those are steps 1, 3, 5 and 7.
"""

import math
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, WrongResult, swapped
from swift_guard.run import job_datasets
from swift_guard.upstream import ROLLOUT_METHODS, Arguments, Dataset, Original, mpu

_ARGUMENTS = 'swift.megatron.arguments.megatron_args:MegatronArguments'

PATCH = Patch(
    group='results',
    fault='`--save_strategy epoch` rounds the length of an epoch down to a whole number of steps. So saves and '
    'evaluations move away from the ends of the epochs, by up to one step per epoch.',
    retire_when='ms-swift counts epochs in samples.',
    contract={
        'DefaultFlowCallback.on_step_end': 'The function sees `save_steps` and `eval_steps` of 1 or 0. The patch '
        'does nothing once a plugin has changed either value.'
    },
    changes_numbers='The steps at which `--save_strategy epoch` saves and evaluates.',
    fault_in={_ARGUMENTS: 'init_iters'},
    swaps={_ARGUMENTS: 'save_steps eval_steps'},
)

_samples_per_epoch = 0  # Stays 0 in a job that this patch leaves alone.
_upstream_intervals = (0, 0)  # save_steps and eval_steps, as upstream has derived them from the epoch.


@PATCH.wraps(f'{_ARGUMENTS}.init_iters')
def record_epoch_length(
    original: Original[None], self: Arguments, train_dataset: Dataset, val_dataset: Dataset
) -> None:
    """Remember the length of an epoch in samples, and the `save_steps` and `eval_steps` that upstream has chosen."""
    global _samples_per_epoch, _upstream_intervals
    original(self, train_dataset, val_dataset)
    _upstream_intervals = (self.save_steps, self.eval_steps)

    _samples_per_epoch = 0
    if self.save_strategy == 'epoch' and self.rlhf_type not in ROLLOUT_METHODS:
        # The sampler drops the samples that do not fill one micro-batch on every rank.
        samples_per_round = self.micro_batch_size * mpu.get_data_parallel_world_size()
        _samples_per_epoch = len(train_dataset) - len(train_dataset) % samples_per_round


@PATCH.wraps('swift.megatron.callbacks.default_flow:DefaultFlowCallback.on_step_end')
def save_at_epoch_end(original: Original[None], self: Any) -> None:
    """Make upstream save and evaluate only if the next step would cross the end of an epoch."""
    changed_by_a_plugin = (self.args.save_steps, self.args.eval_steps) != _upstream_intervals
    if not _samples_per_epoch or changed_by_a_plugin:
        return original(self)

    batch_size = self.args.global_batch_size
    consumed = self.state.consumed_train_samples + batch_size  # Upstream has not counted this step yet.
    left_in_epoch = (-consumed) % _samples_per_epoch

    # For upstream, an interval of 1 means "after this step", and 0 means "never".
    interval = 1 if left_in_epoch < batch_size else 0
    with swapped(self.args, save_steps=interval, eval_steps=interval):
        original(self)


@PATCH.detects(
    WrongResult(
        topic=Topic.EVALUATION,
        when='`--save_strategy epoch` over several epochs, where an epoch is not a whole number of steps',
        consequence='Saves and evaluations drift away from the ends of the epochs, by up to one step per epoch.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects='the steps at which this job saves and evaluates',
    )
)
def saves_drift_from_epoch_ends(job: JobFacts) -> str | None:
    if job['save_strategy'] != 'epoch' or job['rlhf_type'] in ROLLOUT_METHODS or job.is_export:
        return None
    batch_size = job['global_batch_size']
    samples_per_round = job['micro_batch_size'] * job.dp
    if batch_size == samples_per_round or job['num_train_epochs'] == 1:
        return None

    size = job_datasets.size(job.flags, 'dataset', job.outputs.folder)
    if size is None:
        return f'The job saves by epoch. It is affected unless an epoch is a whole number of steps of {batch_size}.'
    samples = size - size % samples_per_round
    interval, leftover = divmod(samples, batch_size)
    if not leftover:
        return None

    last_step = job['train_iters']
    if job['num_train_epochs']:
        last_step = samples * job['num_train_epochs'] // batch_size
    # The first save is too early in the epoch in which the leftover samples add up to a step.
    epoch = math.ceil(batch_size / leftover)
    if not last_step or max(epoch * interval, 1) >= last_step:  # The job saves after its last step in any case.
        return None
    return f'An epoch is {samples / batch_size:.2f} steps long, but unpatched ms-swift counts {interval} for each.'
