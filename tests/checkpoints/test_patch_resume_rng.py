"""A resume restores the random state of every data-parallel rank."""

from tests.harness.auditing import flagged
from tests.harness.training import resume_flags, train, without


def test_each_data_parallel_rank_gets_its_own_random_state_back(resumable, tmp_path):
    flags = {**resumable, 'megatron_extra_kwargs': '{"hidden_dropout": 0.1}'}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', ranks=2)
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    unpatched = train(resume, tmp_path / 'unpatched', ranks=2, env=without('resume-rng'))
    assert unpatched.losses[0] != uninterrupted.losses[2]
    assert train(resume, tmp_path / 'patched', ranks=2).losses == uninterrupted.losses[2:]
    assert 'resume-rng' in flagged(unpatched)
    assert 'resume-rng' not in flagged(tmp_path / 'patched')
