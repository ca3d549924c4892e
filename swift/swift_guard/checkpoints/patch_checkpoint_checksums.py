"""checkpoint-checksums: detect weight files that have changed since they were saved.

Upstream: `load_mcore_checkpoint` loads whatever the files hold. Nothing records what they held when they were saved.

Problem: if a disk or a copy has damaged a checkpoint, the job either trains on wrong weights without a warning, or
crashes in the same place at every restart.

Fix: take the files' checksums while they are written, or else read the files in the background (see checksums.py).
Verify the checksums before a resume. An automatic resume then falls back to the checkpoint before the damaged one, and
a manual resume stops with an error.
"""

from collections.abc import Iterator
from functools import partial, update_wrapper
from pathlib import Path
from types import ModuleType
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.checkpoints import checksum_sharing, checksums, checksums_as_written
from swift_guard.cluster import attempt, identity, sigterm
from swift_guard.patching import Patch, events
from swift_guard.run import completion, resume
from swift_guard.upstream import Arguments, Original, T, mcore_bridge

_SAVER = 'mcore_bridge.utils.safetensors:StreamingSafetensorSaver'
# megatron-core 0.20 and 0.21 have no such module. Their files are read after the save.
_WRITER_MODULE = 'megatron.core.dist_checkpointing.strategies.filesystem_async'

PATCH = Patch(
    group='supervision',
    fault='A job resumes from a checkpoint that was damaged on disk without a warning, or crashes at every restart.',
    retire_when='Megatron verifies the files that it loads.',
    contract={'finalize_training': 'The function waits for the last checksums, for at most 30 minutes.'},
    stops_job='The job would resume from a checkpoint whose files have changed.',
    helped_by={'preemption': 'after SIGTERM, the job waits only briefly for the last checksums'},
    requires={'whole-checkpoints': 'the checksums are stored in its completion marker'},
    swaps={_WRITER_MODULE: '_write_item?'},
    needs={_SAVER: 'current_shard save_dir weight_map', 'mcore_bridge.utils.safetensors': 'save_file'},
)

_is_training = False
_helper: checksum_sharing.Helper | None = None  # Set on the first rank of every node but node 0, while it trains.


@PATCH.wraps(f'{_SAVER}._save_current_shard?')
def hash_shard_beside_its_write(original: Original[T], self: Any, *args: object, **kwargs: object) -> T:
    """Take a safetensors file's checksum from its tensors. An async save calls this in a background thread."""
    from safetensors.torch import save_file

    folder = Path(self.save_dir)
    # A plugin's own `save_file` could write other values than those in memory.
    library_writes = mcore_bridge.utils.safetensors.save_file is save_file
    # Exports and merged copies have no marker in which to record a checksum.
    if not self.current_shard or not library_writes or not (folder / completion.FILE_NAME).is_file():
        return original(self, *args, **kwargs)

    first_tensor = next(iter(self.current_shard))
    shard_hash = checksums_as_written.ShardHash(self.current_shard)
    with shard_hash.computing():
        result = original(self, *args, **kwargs)
    if first_tensor in self.weight_map:
        shard_hash.remember_for(folder, self.weight_map[first_tensor])
    return result


@PATCH.after_import(f'{_WRITER_MODULE}?')
def hash_megatron_files_as_written(module: ModuleType) -> None:
    """Wrap torch's `_write_item` for Megatron's writer only, and not for other users of torch's checkpoints."""
    if hasattr(module, '_write_item'):
        original = module._write_item
        # Megatron inspects the signature, which `update_wrapper` keeps.
        vars(module)['_write_item'] = update_wrapper(partial(_write_item, original), original)


def _write_item(original: Original[T], *args: object, **kwargs: object) -> T:
    if not PATCH.enabled():
        return original(*args, **kwargs)
    return checksums_as_written.write_item(original, *args, **kwargs)


@PATCH.wraps(f'{_WRITER_MODULE}:FileSystemWriterAsync.finish?')
def collect_checksums_of_all_ranks(original: Original[T], self: Any, metadata: object, results: list[Any]) -> T:
    """On rank 0, take the checksums out of the results that Megatron has gathered from all ranks."""
    result = original(self, metadata, results)
    iteration_folder = Path(self.path)
    if (iteration_folder.parent / completion.FILE_NAME).is_file():
        checksums_as_written.remember_from_results(iteration_folder, results)
    return result


@PATCH.wraps('swift.utils.io_utils:update_last_checkpoint_symlink')
def start_checksums(original: Original[T], checkpoint_dir: str) -> T:
    """Start computing a checkpoint's checksums when upstream points the `last-checkpoint` link at it.

    Upstream does so when the save is complete, also in an async save.
    """
    link = original(checkpoint_dir)
    if completion.marker(Path(checkpoint_dir)):
        checksums.start(Path(checkpoint_dir))
    return link


@PATCH.acts(events.TRAIN.during)
def share_reading_among_nodes(call: events.TrainerCall) -> Iterator[None]:
    """Let rank 0 ask the first rank of each other node to read files. A job with one node does not use the store."""
    global _is_training, _helper
    ranks_here = checksum_sharing.ranks_of_this_node()
    if len(ranks_here) < identity.world_size() and identity.rank() == ranks_here.start:
        store = attempt.store(checksum_sharing.STORE_PURPOSE)
        if identity.is_rank_zero():
            checksums.requester = checksum_sharing.Requester(store)
        else:
            _helper = checksum_sharing.Helper(store)
    _is_training = True
    try:
        yield
    finally:
        _is_training = False
        _stop_sharing()


def _stop_sharing() -> None:
    global _helper
    if checksums.requester:
        checksums.requester.close()
        checksums.requester = None
    if _helper:
        _helper.close()
        _helper = None


@PATCH.acts(events.SAVE.during)
def postpone_checksums_during_save(call: events.TrainerCall) -> Iterator[None]:
    """Delay the background work until the save and the `on_save` callbacks that follow it are over.

    The save still deletes old checkpoints after it has moved the `last-checkpoint` link, and a callback may rewrite a
    weight file.
    """
    if _helper:
        _helper.start()
    checksums.postpone()
    yield
    if not _is_training:  # A program has called `save_checkpoint` itself, so no callback need follow.
        checksums.proceed()


@PATCH.acts(events.CALLBACK.during)
def lock_markers_during_callbacks(call: events.TrainerCall) -> Iterator[None]:
    """Keep the checksum threads from writing a completion marker while a trainer callback runs.

    The callback may be deleting a checkpoint, and would fail if a file reappeared in it.
    """
    with completion.amend_lock:
        yield
    checksums.proceed()


@PATCH.acts(events.FINISH.after)
def wait_for_last_checksums(call: events.TrainerCall) -> None:
    """Wait on rank 0 for the last checksums, and keep the other nodes available to it."""
    wait = _helper.wait if _helper else checksums.wait
    wait(checksums.FINAL_WAIT_SECONDS, lambda: sigterm.received)
    if sigterm.received:
        # The scheduler will soon kill the job, so use only a tenth of the grace period.
        wait(settings.GRACE.get() / 10)
    _stop_sharing()


def _verify_automatic_resume(checkpoint: Path) -> str | None:
    if not PATCH.enabled():
        return None
    return checksums.find_damage(checkpoint, completion.format_to_resume_from(checkpoint))


resume.checks.append(_verify_automatic_resume)


@PATCH.wraps('swift.megatron.arguments.megatron_base_args:MegatronBaseArguments.__post_init__')
def verify_manual_resume(original: Original[None], self: Arguments) -> None:
    """Raise if the command resumes from a checkpoint whose files have changed."""
    if not self.finetune:
        for weights in resume.named_weights(self):
            damage = checksums.find_damage(weights.folder, weights.weight_format)
            if damage:
                raise SwiftGuardError(
                    f'Cannot resume from --{weights.flag} {weights.folder}: {damage}. Resume from an earlier '
                    'checkpoint, or let SWIFT_GUARD_RESUME=auto find one. If you changed the weights on purpose, '
                    f"delete the checkpoint's {completion.FILE_NAME}."
                )
    original(self)
