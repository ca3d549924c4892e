"""whole-checkpoints: tell a complete checkpoint from one whose save was interrupted.

Upstream: `BaseMegatronTrainer.save_checkpoint` writes directly into the checkpoint's final folder. For
`--save_total_limit`, `_sorted_checkpoints` counts every such folder, and the oldest are deleted ("rotation"). Which
checkpoint is the best is known only in memory.

Problem: if the job is killed during a save, the unfinished checkpoint looks like any other. A later job can load it,
and rotation keeps it while it deletes complete ones. After a resume, rotation can also delete the best checkpoint.

Fix: write a completion marker before and after each save (see run/completion.py). Refuse to load an unfinished
checkpoint, leave it out of the rotation, and delete it at the next launch. Record the best checkpoint in the marker.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from swift_guard.audit.facts import JobFacts
from swift_guard.checkpoints import checksums, job_identity, rotation_evidence
from swift_guard.checkpoints.resume_facts import resume_of
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, WrongResult, events, swapped
from swift_guard.run import completion, owner, record, resume
from swift_guard.upstream import TRAINER, Arguments, Json, Original, Trainer

PATCH = Patch(
    group='results',
    fault='A checkpoint whose save was interrupted looks complete. A job can load it, and rotation keeps it while it '
    'deletes complete checkpoints. After a resume, rotation can also delete the best checkpoint.',
    report='https://github.com/modelscope/ms-swift/issues/9188',
    retire_when='ms-swift marks a checkpoint as complete, and checks that when it loads and rotates checkpoints.',
    contract={
        'save_checkpoint': 'The folder exists before upstream writes to it, and holds a completion marker.',
        '_sorted_checkpoints': 'Unfinished and damaged checkpoints are left out.',
    },
    stops_job='The job would load a checkpoint whose save did not finish.',
    deletes='Checkpoints whose save did not finish, if `run-owner` is on. The patch also chooses which checkpoints '
    '`--save_total_limit` deletes.',
    helped_by={'run-owner': 'an unfinished checkpoint is deleted only in a folder that this job owns'},
    swaps={'swift.megatron.trainers.base': 'update_last_checkpoint_symlink'},
)

# The checkpoints that this process has begun to save. An async save may still be writing them.
_begun_by_this_process: set[Path] = set()


@PATCH.acts(events.SAVE.during)
def write_completion_marker(call: events.TrainerCall) -> Iterator[None]:
    """Mark the checkpoint as unfinished now, and as complete when upstream moves its `last-checkpoint` link.

    Upstream moves that link when every rank has written everything. In an async save, that is after this event ends.
    """
    from swift.megatron.trainers import base

    trainer = call.trainer
    if is_rank_zero():
        folder = completion.folder_of(trainer.args.output_dir, trainer.state.iteration)
        checksums.cancel(folder)
        completion.begin(folder)
        _begun_by_this_process.add(folder)

    # Collect these values now, because training goes on during an async save.
    marker_fields: Json = {
        'best': {'step': trainer.state.best_global_step, 'metric': trainer.state.best_metric},
        'job': job_identity.current,
        'skipped_steps': list(run_state.of(trainer).skipped_steps or []),
        record.MARKER_KEY: record.essentials(),
    }
    update_link = base.update_last_checkpoint_symlink

    def finish_and_update_link(checkpoint_dir: str) -> object:
        completion.finish(Path(checkpoint_dir), **marker_fields)
        return update_link(checkpoint_dir)

    with swapped(base, update_last_checkpoint_symlink=finish_and_update_link):
        yield


@PATCH.wraps(f'{TRAINER}._sorted_checkpoints')
def rotate_only_complete_checkpoints(original: Original[list[str]], self: Trainer, output_dir: str) -> list[str]:
    """Return the checkpoints that count towards --save_total_limit. Upstream deletes from the front of this list."""
    checkpoints = [folder for folder in original(self, output_dir) if _counts_for_rotation(Path(folder))]
    # Move the newest and the best checkpoint to the end. The sort is stable, so the others keep their order.
    protected = (self.state.last_model_checkpoint, self.state.best_model_checkpoint)
    checkpoints.sort(key=lambda folder: folder in protected)

    limit = self.args.save_total_limit
    if limit:
        for about_to_be_deleted in checkpoints[:-limit]:
            checksums.cancel(Path(about_to_be_deleted))
    return checkpoints


def _counts_for_rotation(folder: Path) -> bool:
    """Return whether a checkpoint is complete, and is not known to be damaged."""
    marker = completion.marker(folder)
    if marker:
        return bool(marker.get('complete')) and not marker.get(checksums.DAMAGED)
    return completion.why_not_resumable(folder) is None


@PATCH.acts(events.TRAIN.before)
def delete_unfinished_checkpoints(call: events.TrainerCall) -> None:
    """Delete what the interrupted saves of earlier launches have left. This runs before the free space is checked."""
    trainer = call.trainer
    output_dir = Path(trainer.args.output_dir)
    if not owner.is_held(output_dir):  # An unfinished checkpoint could be another job's save in progress.
        return

    for folder in resume.checkpoints_in(output_dir):
        if completion.is_unfinished(folder) and folder not in _begun_by_this_process:
            logger.info(f'Deleting {folder}: its save did not finish.')
            shutil.rmtree(f'{folder}-merged', ignore_errors=True)
            shutil.rmtree(folder, ignore_errors=True)


@PATCH.acts(events.LOAD.after)
def restore_best_checkpoint(call: events.TrainerCall) -> None:
    """After a resume in the same run folder, restore the best step and its metric from the completion marker."""
    trainer = call.trainer
    if not trainer.state.iteration:
        return
    resumed_from = completion.folder_of(trainer.args.output_dir, trainer.state.iteration)
    marker = completion.marker(resumed_from) or {}
    best = marker.get('best')
    if best:
        trainer.state.best_global_step = best['step']
        trainer.state.best_metric = best['metric']


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def refuse_incomplete_weights(original: Original[None], self: Arguments) -> None:
    """Raise if any flag names a checkpoint that is not complete."""
    for weights in resume.named_weights(self):
        problem = completion.why_not_loadable(weights.folder, weights.weight_format)
        if problem:
            raise SwiftGuardError(
                f'Cannot load --{weights.flag} {weights.folder}: {problem}. Use a complete checkpoint, or let '
                'SWIFT_GUARD_RESUME=auto find one. Load safetensors with --model or --adapters, and Megatron weights '
                "with --mcore_model or --mcore_adapter. If you changed the weights on purpose, delete the checkpoint's "
                f'{completion.FILE_NAME}.'
            )
    original(self)


_NEWEST_CHECKPOINTS = 10  # An audit looks at this many saves of a run, which bounds its time.


@PATCH.detects(
    WrongResult(
        topic=Topic.EVALUATION,
        when='A save that was interrupted',
        consequence='The unfinished checkpoint looks like any other. A job can load it, and `--save_total_limit` keeps '
        'it while it deletes complete checkpoints.',
        severity=Severity.MODERATE,
        remedy=Remedy.NOTHING,
        advice='Unless a job is still writing that checkpoint, delete it and use a complete one.',
        corrects="the handling of this run's unfinished checkpoint",
    )
)
def unfinished_checkpoint_left(job: JobFacts) -> str | None:
    checkpoints = [save for save in job.outputs.saves if not save.path.name.endswith('-merged')]
    for checkpoint in checkpoints[:_NEWEST_CHECKPOINTS]:
        reason = rotation_evidence.why_unfinished(checkpoint)
        if reason:
            return f'{checkpoint.path.name:.100} is unfinished: {reason}.'
    return None


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='Weights from a checkpoint whose save was interrupted',
        consequence='The job loads the unfinished checkpoint without a warning, although some of its weights can be '
        'missing or outdated.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Start from a complete checkpoint.',
        corrects="this job's start, by refusing an unfinished checkpoint",
    )
)
def unfinished_checkpoint_loaded(job: JobFacts) -> Possibly | None:
    for flag in resume.CHECKPOINT_FLAGS:
        checkpoint = job.folder_in(flag)
        if checkpoint is None or checkpoint.step is None or (flag == 'model' and job['mcore_model']):
            continue
        reason = rotation_evidence.why_unfinished(checkpoint)
        if reason:
            return Possibly(
                f'--{flag} names {checkpoint.path.name}, which is unfinished: {reason}. The weights that the job loads '
                'may still be complete. Check that its first loss continues from the loss before that checkpoint.'
            )
    return None


@PATCH.detects(
    WrongResult(
        topic=Topic.RESUMING,
        when='A resume in the same run folder, with `--save_total_limit` and a validation set',
        consequence='The job forgets which checkpoint is the best, so rotation can delete that checkpoint, and a worse '
        'one is reported as the best.',
        severity=Severity.MODERATE,
        remedy=Remedy.NOTHING,
        advice='The remaining checkpoints are intact. To get the best one back, train again up to its step.',
        corrects='which checkpoint this job keeps as the best',
    )
)
def best_checkpoint_forgotten(job: JobFacts) -> str | Possibly | None:
    resumed = resume_of(job)
    if resumed is None:
        return None
    return rotation_evidence.of_lost_best_checkpoint(resumed)
