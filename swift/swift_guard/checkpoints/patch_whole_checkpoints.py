import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from swift_guard.checkpoints import checksums, job
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.patching import Patch, events, swapped
from swift_guard.run import completion, owner, resume
from swift_guard.upstream import TRAINER, Arguments, Json, Original, Trainer

PATCH = Patch(
    group='results',
    fault='A checkpoint whose save was cut off looks finished. It can be loaded, and rotation deletes whole ones, '
    'or after a resume the best one, in its favour.',
    report='https://github.com/modelscope/ms-swift/issues/9188',
    retire_when='ms-swift marks a checkpoint as complete, and heeds the mark.',
    contract={
        'save_checkpoint': 'The folder exists before upstream writes to it, and holds a completion marker.',
        '_sorted_checkpoints': 'Unfinished and damaged checkpoints are left out.',
    },
    stops_job='The job would load a checkpoint whose save did not finish.',
    deletes='Checkpoints whose save did not finish, if `run-owner` is on. It also chooses which '
    'checkpoints `--save_total_limit` deletes.',
    helped_by={'run-owner': 'an unfinished checkpoint is deleted only in a folder that this job owns'},
    swaps={'swift.megatron.trainers.base': 'update_last_checkpoint_symlink'},
)

_begun: set[Path] = set()  # by this process, and perhaps still being written


@PATCH.acts(events.SAVE.during)
def mark_first_and_last(call: events.TrainerCall) -> Iterator[None]:
    """Upstream moves its link once every rank has written everything, in an async save too."""
    trainer = call.trainer
    from swift.megatron.trainers import base

    if is_rank_zero():
        folder = completion.folder_of(trainer.args.output_dir, trainer.state.iteration)
        checksums.cancel(folder)
        completion.begin(folder)
        _begun.add(folder)
    best = {'step': trainer.state.best_global_step, 'metric': trainer.state.best_metric}
    facts = {'best': best, 'job': job.current, 'skipped_steps': list(run_state.of(trainer).skipped_steps or ())}
    with swapped(base, update_last_checkpoint_symlink=partial(_finish, base.update_last_checkpoint_symlink, facts)):
        yield


def _finish(link: Callable[[str], object], facts: Json, folder: str) -> object:
    completion.finish(Path(folder), **facts)
    return link(folder)


@PATCH.wraps(f'{TRAINER}._sorted_checkpoints')
def rotate_whole_ones(original: Original[list[str]], self: Trainer, output_dir: str) -> list[str]:
    """Upstream deletes from the front of this list."""
    whole = [folder for folder in original(self, output_dir) if _counts(Path(folder))]
    whole.sort(key=lambda folder: folder in (self.state.last_model_checkpoint, self.state.best_model_checkpoint))
    for doomed in whole[: -(self.args.save_total_limit or 0)]:
        checksums.cancel(Path(doomed))
    return whole


def _counts(folder: Path) -> bool:
    marker = completion.marker(folder)
    if marker:
        return bool(marker.get('complete')) and not marker.get(checksums.DAMAGED)
    return not completion.flaw_as_a_whole(folder)


@PATCH.acts(events.TRAIN.before)
def clear_debris_first(call: events.TrainerCall) -> None:
    """Before the free space is counted."""
    trainer = call.trainer
    output_dir = Path(trainer.args.output_dir)
    if owner.is_held(output_dir):  # otherwise an unfinished checkpoint may be another job's save in progress
        for folder in output_dir.glob('checkpoint-*[0-9]'):
            if completion.is_debris(folder) and folder not in _begun:
                logger.info(f'Deleting {folder}: its save did not finish.')
                for debris in (f'{folder}-merged', folder):
                    shutil.rmtree(debris, ignore_errors=True)


@PATCH.acts(events.LOAD.after)
def remember_the_best(call: events.TrainerCall) -> None:
    trainer = call.trainer
    resumed = completion.folder_of(trainer.args.output_dir, trainer.state.iteration)
    if trainer.state.iteration and (best := (completion.marker(resumed) or {}).get('best')):
        trainer.state.best_global_step, trainer.state.best_metric = best['step'], best['metric']


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def refuse_unfinished(original: Original[None], self: Arguments) -> None:
    for flag, folder, form in resume.named_weights(self):
        if flaw := completion.flaw(folder, form):
            raise SwiftGuardError(
                f'Cannot load --{flag} {folder}: {flaw}. Name a whole checkpoint, or let SWIFT_GUARD_RESUME=auto '
                'find one. Load safetensors with --model or --adapters, and Megatron weights with --mcore_*. '
                f'If you changed its weight files on purpose, delete its {completion.FILE_NAME}.'
            )
    original(self)
