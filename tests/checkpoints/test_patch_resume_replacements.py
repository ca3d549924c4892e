"""After a resume by hand, the samples that fail to encode get the uninterrupted run's replacements."""

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.training import resume_flags, train, without

OFF = without('resume-replacements')


@pytest.fixture
def lazy(resumable):
    """Return the flags of a job in which many samples are too long."""
    return {**resumable, 'lazy_tokenize': True, 'max_length': 70}


def test_a_resume_trains_on_the_same_samples(lazy, tmp_path):
    first = train(lazy, tmp_path / 'first')
    resumed = resume_flags(lazy, first.checkpoint(2))
    assert train(resumed, tmp_path / 'unpatched', env=OFF).losses != first.losses[2:]
    assert train(resumed, tmp_path / 'patched').losses == first.losses[2:]
    assert 'resume-replacements' in flagged(tmp_path / 'unpatched')
    assert 'resume-replacements' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_a_first_launch_is_unchanged(lazy, tmp_path):
    assert train(lazy, tmp_path / 'patched').losses == train(lazy, tmp_path / 'unpatched', env=OFF).losses
    assert 'resume-replacements' not in flagged(tmp_path / 'unpatched')


@pytest.mark.parametrize('persistent, ranks', [long(True, 2), long(False, 1)])
def test_with_workers_and_across_epochs(lazy, tmp_path, persistent, ranks):
    # An epoch has 5 steps. With 3 workers, step 2 ends within a turn of the workers, and step 10 ends an epoch.
    flags = {**lazy, 'dataloader_num_workers': 3, 'dataloader_persistent_workers': persistent}
    flags.update(train_dataloader_shuffle=True, global_batch_size=8, train_iters=12)
    first = train(flags, tmp_path / 'first', ranks=ranks)
    second = train(resume_flags(flags, first.checkpoint(2)), tmp_path / 'second', ranks=ranks)
    assert second.losses == first.losses[2:]
    third = train(resume_flags(flags, second.checkpoint(10)), tmp_path / 'third', ranks=ranks)
    assert third.losses == first.losses[10:]
