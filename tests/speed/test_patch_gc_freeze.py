"""During training, the garbage collector scans only the objects that were created after the first step."""

import gc

from tests.harness.training import train, without


def count_scanned_objects():
    """The rank's result is the number of unfrozen objects at the first save, and of frozen ones after training."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    gc.unfreeze()  # as in a real rank, which is not forked from a prepared process
    save = BaseMegatronTrainer.save_checkpoint
    object_counts = []

    def count_and_save(self):
        object_counts.append(len(gc.get_objects()))
        return save(self)

    BaseMegatronTrainer.save_checkpoint = count_and_save
    return lambda: (object_counts[0], gc.get_freeze_count())


def test_a_collection_scans_only_what_training_has_added(sft, tmp_path):
    flags = {**sft, 'train_iters': 2}
    unpatched = train(flags, tmp_path / 'unpatched', count_scanned_objects, env=without('gc-freeze'))
    patched = train(flags, tmp_path / 'patched', count_scanned_objects)
    assert patched.losses == unpatched.losses
    scanned, frozen_afterwards = patched.job.results[0]
    scanned_when_unpatched, _ = unpatched.job.results[0]
    assert scanned < scanned_when_unpatched / 20
    assert frozen_afterwards == 0
