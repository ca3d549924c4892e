import gc

from tests.harness.training import train, without


def note_what_a_collection_walks():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    gc.unfreeze()  # as in a real rank, which is not forked from a prepared process
    save, walked = BaseMegatronTrainer.save_checkpoint, []
    BaseMegatronTrainer.save_checkpoint = lambda self: walked.append(len(gc.get_objects())) or save(self)
    return lambda: (walked[0], gc.get_freeze_count())


def test_a_collection_walks_only_what_training_has_added(sft, tmp_path):
    flags = {**sft, 'train_iters': 2}
    stock = train(flags, tmp_path / 'stock', note_what_a_collection_walks, env=without('gc-freeze'))
    patched = train(flags, tmp_path / 'patched', note_what_a_collection_walks)
    assert patched.losses == stock.losses
    walked, frozen_afterwards = patched.job.results[0]
    assert (walked < stock.job.results[0][0] / 20, frozen_afterwards) == (True, 0)
