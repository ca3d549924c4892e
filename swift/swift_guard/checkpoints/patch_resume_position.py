"""resume-position: restore the step, the learning rate and the position in the data from every checkpoint.

Upstream: `BaseMegatronTrainer._load_checkpoint` takes the step from the mcore checkpoint that it loads last, and
restores the scheduler only together with the optimizer. `_prepare_dataloader` skips the consumed samples of an ordinary
dataset, but not those of a stream.

Problem: after a resume, (1) an adapter in safetensors on an mcore base model starts again at step 0, (2) without
optimizer state, the learning-rate schedule starts again, and (3) a stream starts again from its beginning. (4) A resume
exactly at the end of an epoch can skip leftover samples that the uninterrupted run trains on.

Fix: restore the step and the scheduler after loading, read and discard the samples of a stream that were trained on,
and give the sampler its leftover samples back.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import position_evidence, schedule_evidence
from swift_guard.checkpoints.resume_facts import Resume, resume_of, training_steps
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.files import read_json
from swift_guard.log import logger
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult, events
from swift_guard.upstream import ROLLOUT_METHODS, TRAINER, Arguments, Json, Original, Trainer

_SAMPLER = 'swift.megatron.trainers.batch_sampler:MegatronPretrainingRandomSampler'

PATCH = Patch(
    group='results',
    fault='After a resume, a stream starts again from its beginning. Without optimizer state, the learning-rate '
    'schedule starts again too. With an adapter on an mcore model, the entire run does. A resume at the end of an '
    'epoch skips the samples that were left over.',
    report='https://github.com/modelscope/ms-swift/issues/4505',
    retire_when='ms-swift restores the step, the schedule and the position in a stream from every checkpoint.',
    contract={
        'cyclic_iter': 'After a resume, the samples of a stream that were trained on are read from it and discarded.'
    },
    changes_numbers='The step, the learning rate and the position in the data after a resume.',
    fault_in={TRAINER: '_load_checkpoint _prepare_dataloader', _SAMPLER: '__iter__'},
    needs={TRAINER: '_load_iteration'},
)


@PATCH.acts(events.LOAD.after)
def restore_step_and_schedule(call: events.TrainerCall) -> None:
    """Restore the step, the count of consumed samples and the scheduler, wherever upstream has left them at 0."""
    trainer = call.trainer
    args = trainer.args
    state = trainer.state
    if args.finetune:
        return

    if args.adapters and not args.mcore_adapter:  # Loading an mcore base model has reset the step.
        state.iteration = trainer._load_iteration()
    samples_trained = state.iteration * args.global_batch_size
    if not state.consumed_train_samples:
        state.consumed_train_samples = samples_trained
    if not trainer.opt_param_scheduler.num_steps:  # Megatron's scheduler counts its "steps" in samples.
        trainer.opt_param_scheduler.step(increment=samples_trained)


@PATCH.wraps(f'{TRAINER}._prepare_data_iterator')
def skip_consumed_part_of_stream(original: Original[Any], self: Trainer, *others: object, **kwargs: object) -> Any:
    """Advance a streamed training set to the position at which the checkpoint was saved."""
    train_iterator, val_iterator = original(self, *others, **kwargs)
    args = self.args
    consumed_samples = self.state.consumed_train_samples
    if not args.streaming or not consumed_samples:
        return train_iterator, val_iterator

    if args.rlhf_type in ROLLOUT_METHODS:
        logger.warning(
            f'The stream starts again from its beginning, because a resume with --rlhf_type {args.rlhf_type} cannot '
            'restore its position. The job will train on some samples again.'
        )
    elif _uses_same_dataset_as_checkpoint(args):
        if is_rank_zero():
            logger.info(f'Skipping the {consumed_samples:,} samples of the stream that the checkpoint has trained on.')
        consumed_micro_batches = consumed_samples * args.num_microbatches // args.global_batch_size
        for _ in range(consumed_micro_batches):
            next(train_iterator)
    return train_iterator, val_iterator


def _uses_same_dataset_as_checkpoint(args: Arguments) -> bool:
    """Return False if the job continues on another dataset, such as the next shard, which is read from its start."""
    saved_datasets = _saved_flags(args).get('dataset', args.dataset)
    return position_evidence.have_same_file_names(saved_datasets, args.dataset)


def _saved_flags(args: Arguments) -> Json:
    """Return the args.json of the checkpoint that the job resumes from, or an empty dict if there is none."""
    for folder in [args.mcore_adapter, *args.adapters, args.mcore_model, args.model_dir]:
        if not folder:
            continue
        saved = read_json(Path(folder, 'args.json'))
        if saved:
            return saved
    return {}


@PATCH.wraps(f'{_SAMPLER}.__iter__')
def replay_leftover_samples(original: Original[Iterator[list[int]]], self: Any) -> Iterator[list[int]]:
    """After a resume exactly at the end of an epoch, first yield the samples that this epoch had left over.

    An epoch ends with the last round in which every rank has a full micro-batch. The samples after that round may still
    fill one micro-batch on some ranks. In an uninterrupted run, such a rank trains on that micro-batch in place of its
    first micro-batch of the next epoch. A new sampler would start directly with the next epoch.
    """
    samples_per_round = self.micro_batch_times_data_parallel_size
    num_leftover = self.last_batch_size
    samples_per_epoch = self.total_samples - num_leftover
    # Upstream sets `epoch` when the sampler is first iterated.
    is_resuming = not hasattr(self, 'epoch') and self.consumed_samples > 0
    can_have_extra_batch = num_leftover > 0 and samples_per_epoch > samples_per_round

    if is_resuming and can_have_extra_batch and self.consumed_samples % samples_per_epoch == 0:
        # Step back by one round. Upstream then yields that round's micro-batch, which was already trained on, followed
        # by the leftover micro-batch if this rank has one.
        self.consumed_samples -= samples_per_round
        yield from list(original(self))[1:]
    yield from original(self)


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume by hand with `--adapters` on an `--mcore_model`',
        consequence='The whole run starts again, so the adapter repeats the steps and the samples that it has already '
        'trained on.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact, so resume from it again.',
        corrects='the step at which this job resumes',
    )
)
def run_starts_again(job: JobFacts) -> str | None:
    resume = resume_of(job)
    if resume is None or not position_evidence.restarts_at_step_zero(resume):
        return None
    evidence = f'The job resumes {resume.name} with --adapters and --mcore_model.'
    logged = training_steps(job.outputs.first_steps)
    if logged and resume.step and logged[0].step <= resume.step and not job.had_on(PATCH.name):
        evidence += f' Its log begins at step {logged[0].step}.'
    return evidence


def _resume_that_keeps_its_step(job: JobFacts) -> Resume | None:
    """Return the job's resume, unless the whole run starts again. That wrong result includes all of the next ones."""
    resume = resume_of(job)
    if resume is None or position_evidence.restarts_at_step_zero(resume):
        return None
    return resume


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume by hand without optimizer state, and a learning rate that is not constant',
        consequence='The learning-rate schedule starts again, with its warm-up, and the run ends before the rate has '
        'fully decayed.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact, so resume from it again.',
        corrects="the position in the learning-rate schedule after this job's resume",
    )
)
def schedule_starts_again(job: JobFacts) -> str | None:
    resume = _resume_that_keeps_its_step(job)
    if resume is None or resume.loads_optimizer:
        return None
    has_warmup = job['lr_warmup_fraction'] or (job['lr_warmup_fraction'] is None and job['lr_warmup_iters'])
    has_decay = job['lr_decay_style'] != 'constant' and job['min_lr'] != job['lr']
    if not has_warmup and not has_decay:
        return None

    schedule = 'a warm-up' if has_warmup else f'--lr_decay_style {job["lr_decay_style"]!s:.20}'
    evidence = f'The job resumes {resume.name} without optimizer state, and has {schedule}.'
    return f'{evidence} {schedule_evidence.other_rate_in_log(resume) or ""}'.strip()


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume by hand of a streaming dataset',
        consequence='The stream starts again from its beginning, so the run repeats its first samples in place of new '
        'ones.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact, so resume from it again.',
        corrects="the position in the stream after this job's resume",
    )
)
def stream_starts_again(job: JobFacts) -> str | None:
    resume = _resume_that_keeps_its_step(job)
    if resume is None or job['rlhf_type'] in ROLLOUT_METHODS:
        return None
    return position_evidence.of_restarted_stream(resume)


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume of a streaming dataset in GRPO or GKD',
        consequence='The stream starts again from its beginning, so the run repeats its first samples in place of new '
        'ones.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='No patch restores this position. Resume with a `--dataset` that holds only the remaining samples.',
        corrects=None,
    )
)
def rollout_stream_starts_again(job: JobFacts) -> str | None:
    resume = resume_of(job)
    if resume is None or job['rlhf_type'] not in ROLLOUT_METHODS:
        return None
    return position_evidence.of_restarted_stream(resume)


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume by hand from the safetensors of a checkpoint without `iter_*/common.pt`. megatron-core 0.19 '
        'does not write that file',
        consequence='The step continues, but the dataset starts again from its beginning.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        advice='The checkpoint that was resumed is intact, so resume from it again.',
        corrects="the position in the dataset after this job's resume",
    )
)
def dataset_starts_again(job: JobFacts) -> str | Possibly | None:
    resume = _resume_that_keeps_its_step(job)
    if resume is None:
        return None
    return position_evidence.of_lost_sample_count(resume)


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when="A resume at the end of an epoch, where one rank's leftover samples filled a micro-batch",
        consequence='In one step, that rank trains on other samples than in an uninterrupted run.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="the samples of the first step after this job's resume",
    )
)
def leftover_samples_skipped(job: JobFacts) -> str | Possibly | None:
    resume = _resume_that_keeps_its_step(job)
    if resume is None:
        return None
    return position_evidence.of_skipped_leftover(resume)
