"""background-saves: make `--async_save true` write safetensors, adapters and the merged copy in the background too.

Upstream: `--async_save true` covers only Megatron's own format. `GPTBridge.save_weights` always writes safetensors in
the foreground, on rank 0. The flag is refused together with `--save_total_limit`.

Problem: every device waits for one rank's disk. With `--no_save_optim true`, the flag has no effect at all.

Fix: during a save, the bridge's saver only takes a snapshot of each tensor, and a thread passes the snapshots to
upstream's real saver (see background_save.py). When those files and Megatron's are on the disk, the thread marks the
checkpoint as complete, moves the `last-checkpoint` link and rotates the checkpoints.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard import settings
from swift_guard.checkpoints.background_save import BackgroundSave
from swift_guard.checkpoints.save_coordinator import SaveCoordinator
from swift_guard.checkpoints.snapshots import Snapshots
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import run_state
from swift_guard.log import logger, warn_once
from swift_guard.patching import Overlay, Patch, events, swapped, user_code
from swift_guard.run import completion, safetensors_headers
from swift_guard.upstream import TRAINER, Arguments, Original, Tensor, Trainer, later_flag, mcore_bridge, swift

PATCH = Patch(
    group='speed',
    fault='`--async_save true` does not cover safetensors, has no effect with `--no_save_optim true`, and is refused '
    'together with `--save_total_limit`.',
    retire_when='ms-swift writes safetensors in the background, and rotates checkpoints after an async save.',
    contract={
        'save_checkpoint': 'With `--async_save true`, the method first waits for the previous save, and returns before '
        'the safetensors are written. They are written in the foreground if a plugin takes part in the save.',
        'finalize_training': 'The last checkpoint is complete before `on_train_end` is called.',
    },
    stops_job='A background save has failed, for example on a full disk.',
    deletes='With `--async_save true`, the checkpoints beyond `--save_total_limit`, once the new one is complete.',
    tuned_by=(settings.SAVE_MEMORY,),
    requires={
        'whole-checkpoints': 'its completion marker keeps a save in progress from being loaded or counted',
        'watchdog': 'it ends the other ranks if the write fails or is stuck',
    },
    swaps={
        'swift.megatron.trainers.base': 'update_last_checkpoint_symlink',
        'swift.megatron.arguments.megatron_args:MegatronArguments': 'async_save',
        'mcore_bridge.bridge.gpt_bridge': 'StreamingSafetensorSaver',
    },
    needs={
        TRAINER: 'bridge callbacks _rotate_checkpoints',
        'swift.megatron.utils.megatron_lm_utils': 'maybe_finalize_async_save is_empty_async_queue',
        'mcore_bridge.utils.safetensors:StreamingSafetensorSaver': 'add_tensor finalize save_dir total_size '
        'peft_format',
    },
)

# A plugin that defines one of these methods of the trainer runs right after a save, or as a part of it.
_METHODS_AROUND_A_SAVE = (
    'run_train_step',
    'save_checkpoint',
    'call_event',
    '_rotate_checkpoints',
    '_sorted_checkpoints',
)
# A callback that uses one of these attributes can find a checkpoint at any other time.
_WAYS_TO_A_CHECKPOINT = ('save_checkpoint', 'last_model_checkpoint', 'best_model_checkpoint', 'output_dir')


@PATCH.wraps('swift.megatron.arguments.megatron_args:MegatronArguments.__post_init__')
def allow_save_total_limit(original: Original[None], self: Arguments) -> None:
    """Hide --async_save from upstream's check of --save_total_limit. Nothing else in this method reads the flag."""
    if not self.async_save or self.save_total_limit is None:
        return original(self)
    with swapped(self, async_save=False):
        original(self)


@PATCH.acts(events.TRAIN.during)
def wait_before_leaving(call: events.TrainerCall) -> Iterator[None]:
    """Allow background saves during training, and wait for the last one however training ends."""
    trainer = call.trainer
    if not trainer.args.async_save:
        yield
        return

    state = run_state.of(trainer)
    coordinator = SaveCoordinator()
    state.save_coordinator = coordinator
    try:
        yield
    except BaseException as error:
        coordinator.wait_alone(error, can_complete=swift.megatron.utils.megatron_lm_utils.is_empty_async_queue())
        raise
    else:
        _wait_for_pending_save(trainer, 'Training has ended.')  # A plugin may have replaced `finalize_training`.
    finally:
        state.save_coordinator = None


@PATCH.acts(events.ITERATION.before)
def report_failed_save(call: events.TrainerCall) -> None:
    coordinator = run_state.of(call.trainer).save_coordinator
    if coordinator:
        coordinator.check_before_step()


@PATCH.acts(events.FINISH.before)
def wait_for_last_save(call: events.TrainerCall) -> None:
    _wait_for_pending_save(call.trainer, 'Training has ended.')


def _wait_for_pending_save(trainer: Trainer, reason: str) -> None:
    """Wait for Megatron's part of the previous save, and then for the safetensors. Every rank must call this."""
    coordinator = run_state.of(trainer).save_coordinator
    if coordinator and coordinator.is_pending:
        swift.megatron.utils.megatron_lm_utils.maybe_finalize_async_save(trainer.args, blocking=True)
        coordinator.wait_together(reason)


@PATCH.acts(events.SAVE.during)
def save_in_background(call: events.TrainerCall) -> Iterator[None]:
    trainer = call.trainer
    if not trainer.args.async_save:
        yield
        return
    coordinator = run_state.of(trainer).save_coordinator
    if coordinator is None:  # Another loop than `train` runs the steps, so nothing would wait for a thread.
        with _in_foreground(trainer):
            yield
        return

    _wait_for_pending_save(trainer, 'The next save is due. To avoid this wait, raise --save_steps.')
    coordinator.count_save()
    if not is_rank_zero():
        yield
    elif _plugin_needs_the_files(trainer):
        with _in_foreground(trainer):
            yield
        coordinator.note_foreground_save()
    else:
        with _in_background(trainer, coordinator):
            yield
    coordinator.is_pending = True


def _plugin_needs_the_files(trainer: Trainer) -> bool:
    """Return whether a user's code may expect the safetensors as soon as the save returns. If so, say that once."""
    files = [
        user_code.in_methods(trainer, _METHODS_AROUND_A_SAVE),
        user_code.in_methods(trainer.bridge, ['save_weights']),
        user_code.in_methods(mcore_bridge.bridge.gpt_bridge.StreamingSafetensorSaver, ['add_tensor', 'finalize']),
    ]
    files += [user_code.in_methods(callback, ['on_save']) for callback in trainer.callbacks]
    files += [user_code.in_callbacks(trainer.args.callbacks, mentioning=name) for name in _WAYS_TO_A_CHECKPOINT]
    plugin = next(filter(None, files), None)
    if plugin and trainer.args.save_safetensors:
        warn_once(
            f'Safetensors are saved in the foreground despite --async_save true, because {plugin} may read a '
            'checkpoint right after its save. For shorter pauses, do that work outside the job.'
        )
    return plugin is not None


@contextlib.contextmanager
def _in_foreground(trainer: Trainer) -> Iterator[None]:
    """Leave the save as it is, but rotate again if Megatron's part completes the checkpoint later."""
    base = swift.megatron.trainers.base
    mark_as_complete = base.update_last_checkpoint_symlink
    has_returned = False

    def complete_and_rotate(checkpoint_dir: str) -> object:
        link = mark_as_complete(checkpoint_dir)
        if has_returned:
            _rotate(trainer)
        return link

    with swapped(base, update_last_checkpoint_symlink=complete_and_rotate):
        yield
    has_returned = True


@contextlib.contextmanager
def _in_background(trainer: Trainer, coordinator: SaveCoordinator) -> Iterator[None]:
    """On rank 0, hand the safetensors and the completion of the checkpoint to a thread.

    Upstream moves the `last-checkpoint` link when all else is written: at the end of the save or, if Megatron writes
    its own format in the background, in a later step. The thread completes the checkpoint only after that call.
    """
    base = swift.megatron.trainers.base
    save = coordinator.start_in_background(completion.folder_of(trainer.args.output_dir, trainer.state.iteration))
    # Take this function now. It includes what other patches have swapped in for this save only.
    mark_as_complete = base.update_last_checkpoint_symlink
    linked_during_save: list[str] = []
    has_returned = False

    def complete(checkpoint_dir: str) -> None:
        if has_returned:
            save.complete(partial(mark_as_complete, checkpoint_dir), partial(_rotate, trainer))
        else:
            linked_during_save.append(checkpoint_dir)

    with swapped(base, update_last_checkpoint_symlink=complete), _deferring_savers(trainer, coordinator, save):
        yield
    has_returned = True
    logger.info(f'{save.folder} is being written in the background, and is not complete yet.')
    if linked_during_save:
        complete(linked_during_save[0])


@contextlib.contextmanager
def _deferring_savers(trainer: Trainer, coordinator: SaveCoordinator, save: BackgroundSave) -> Iterator[None]:
    """Give the bridge savers that queue their work. The checks that follow a save still get the tensors' shapes."""
    if later_flag(trainer.args, 'bridge_backend') != 'mcore-bridge':
        yield
        return
    saver_class = mcore_bridge.bridge.gpt_bridge.StreamingSafetensorSaver

    def create_saver(*args: object, **kwargs: object) -> Any:
        saver = saver_class(*args, **kwargs)
        snapshots = Snapshots(trainer.unwrapped_models)
        file_name = safetensors_headers.ADAPTER_FILE if saver.peft_format else safetensors_headers.MODEL_FILE
        shapes: safetensors_headers.Shapes = {}
        safetensors_headers.being_written[Path(saver.save_dir, file_name)] = shapes

        def add_tensor(name: str, tensor: Tensor) -> None:
            coordinator.raise_if_failed()
            shapes[name] = tuple(tensor.shape)
            save.add_tensor(saver, name, tensor, snapshots.take)

        return Overlay(saver, add_tensor=add_tensor, finalize=partial(save.finalize, saver))

    try:
        with swapped(mcore_bridge.bridge.gpt_bridge, StreamingSafetensorSaver=create_saver):
            yield
    finally:
        safetensors_headers.being_written.clear()


def _rotate(trainer: Trainer) -> None:
    """Enforce --save_total_limit. Upstream's own call came while the new checkpoint did not count yet."""
    if trainer.args.save_total_limit:
        trainer._rotate_checkpoints(trainer.args.output_dir)
