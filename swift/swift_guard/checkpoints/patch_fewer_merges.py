"""fewer-merges: with SWIFT_GUARD_MERGE=last-and-best, merge LoRA only for the last and the best checkpoint.

Upstream: at each save of a LoRA job, `BaseMegatronTrainer.save_checkpoint` writes the adapter, and then the entire
model with the adapter merged into it. `--merge_lora false` turns that off for the final save too.

Problem: the merged copy is as large as the model, and all ranks wait while it is written. A resume needs only the
adapter, and most merged copies are never read.

Fix: run each other save with `merge_lora` set to false. Nobody knows in advance which checkpoint will be the best, so
each new best one is merged, and the merged copy of the earlier best one is then deleted (see merged_copies.py).
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from swift_guard import settings
from swift_guard.checkpoints import merged_copies
from swift_guard.cluster import barrier, sigterm
from swift_guard.cluster.identity import is_last_rank, is_rank_zero
from swift_guard.common import merging, run_state
from swift_guard.log import logger
from swift_guard.patching import Patch, events, swapped
from swift_guard.run import completion
from swift_guard.upstream import BRIDGE, Trainer

PATCH = Patch(
    group='speed',
    fault='A LoRA job writes the entire merged model at every save, although a resume needs only the adapter.',
    retire_when='ms-swift can merge LoRA only for the last and the best checkpoint.',
    contract={
        'save_checkpoint': '`args.merge_lora` is false in a save that is neither the last nor the best, and no '
        '`-merged` folder is written. The patch does nothing if the file of a plugin that runs at each save contains '
        '`-merged`, unless it also contains `SWIFT_GUARD_MERGE`.'
    },
    deletes='The merged copy of the best checkpoint, when a better checkpoint and its merged copy are complete.',
    changes_numbers='Only where `lora-merge` does not apply: there are fewer merges that round the base weights.',
    setting=(settings.MERGE, 'last-and-best'),
    requires={'whole-checkpoints': 'its completion marker says when the new best checkpoint is complete'},
    swaps={'swift.megatron.arguments.megatron_args:MegatronArguments': 'merge_lora'},
    needs={BRIDGE: '_support_hf_grouped_lora?', 'swift.megatron.callbacks': 'megatron_callbacks_map'},
)


class _Reasons(NamedTuple):
    """The reasons to write the merged copy in one save."""

    is_last: bool
    is_best: bool
    # An earlier launch has left a copy for this step. If it were not written again, it would not match the adapter.
    has_old_copy: bool


@PATCH.acts(events.TRAIN.before)
def decide_for_this_job(call: events.TrainerCall) -> None:
    """Decide for all ranks alike whether this job leaves out merged copies, and say so once."""
    trainer = call.trainer
    with barrier.open_barrier('merges') as ranks:  # A plugin's file can differ between the nodes.
        obstacle = ranks.decide(merging.obstacle(trainer), _first_obstacle)
    if obstacle:
        if is_rank_zero():
            logger.warning(f'{settings.MERGE.as_set()} has no effect: {obstacle}.')
        return

    best_copies = merged_copies.BestCopies(trainer.args.output_dir)
    run_state.of(trainer).best_copies = best_copies
    if is_rank_zero():
        _log_what_is_merged(trainer)
        if trainer.state.best_global_step:  # The job has been resumed.
            best_copies.take_over(trainer.state.best_global_step, PATCH.name)


def _first_obstacle(obstacles_by_rank: list[str | None]) -> str:
    for obstacle in obstacles_by_rank:
        if obstacle:
            return obstacle
    return ''


def _log_what_is_merged(trainer: Trainer) -> None:
    logger.info(f'With {settings.MERGE.as_set()}, only the last and the best checkpoint get a merged copy.')
    plugins = merging.plugins_in_a_save(trainer)
    if plugins:
        logger.warning(
            f'{plugins[0]} runs at each save, and most checkpoints will have no {merging.SUFFIX} folder. If that code '
            f'needs the folder, {settings.MERGE.how_to_turn_off()}.'
        )


@PATCH.acts(events.SAVE.during)
def merge_only_last_and_best(call: events.TrainerCall) -> Iterator[None]:
    """Turn merging off for this save, unless some rank has a reason to merge."""
    trainer = call.trainer
    best_copies = run_state.of(trainer).best_copies
    if best_copies is None or not trainer.args.merge_lora:  # The save after SIGTERM has turned it off already.
        yield
        return

    reasons = _agree_on_reasons(trainer)
    if is_rank_zero():
        best_copies.delete_replaced()  # The previous save may have become complete in the background.
    with swapped(trainer.args, merge_lora=any(reasons)):
        yield
    if is_rank_zero():
        if reasons.is_best:
            best_copies.add(trainer.state.iteration)
        best_copies.delete_replaced()


def _agree_on_reasons(trainer: Trainer) -> _Reasons:
    """Return the same reasons on every rank, because the export of a merged copy is a series of collectives."""
    merged_folder = merged_copies.folder_of(trainer.args.output_dir, trainer.state.iteration)
    own_reasons = _Reasons(
        is_last=merging.is_last_save(trainer),
        is_best=is_last_rank() and merging.is_best_save(trainer),
        has_old_copy=is_rank_zero() and merged_folder.exists(),
    )
    reasons_by_rank = barrier.all_gather_objects(tuple(own_reasons))
    return _Reasons(*map(any, zip(*reasons_by_rank, strict=True)))


@PATCH.acts(events.FINISH.after)
def check_final_copies(call: events.TrainerCall) -> None:
    """Delete what the last async save has replaced. Warn if the last or the best checkpoint has no merged copy.

    A last checkpoint has none if a callback has ended the job only after that save.
    """
    trainer = call.trainer
    best_copies = run_state.of(trainer).best_copies
    if best_copies is None or not is_rank_zero() or sigterm.received:
        return
    best_copies.delete_replaced()

    checkpoints = []
    if trainer.state.last_model_checkpoint:
        checkpoints.append(Path(trainer.state.last_model_checkpoint))
    if trainer.state.best_global_step:
        checkpoints.append(completion.folder_of(trainer.args.output_dir, trainer.state.best_global_step))
    for checkpoint in dict.fromkeys(checkpoints):
        merged_folder = Path(f'{checkpoint}{merging.SUFFIX}')
        if checkpoint.is_dir() and not merged_folder.exists():
            logger.warning(
                f'{checkpoint} is the last or the best checkpoint, but has no merged copy. To write one, run '
                f'`megatron export --adapters {checkpoint} --to_hf true --output_dir {merged_folder}`.'
            )
