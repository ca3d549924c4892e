from tests.harness.training import resume_flags, train, without


def test_each_replica_draws_on_where_it_stopped(resumable, tmp_path):
    flags = {**resumable, 'megatron_extra_kwargs': '{"hidden_dropout": 0.1}'}
    unbroken = train(flags, tmp_path / 'unbroken', ranks=2)
    resume = resume_flags(flags, unbroken.checkpoint(2))
    assert train(resume, tmp_path / 'stock', ranks=2, env=without('resume-rng')).losses[0] != unbroken.losses[2]
    assert train(resume, tmp_path / 'patched', ranks=2).losses == unbroken.losses[2:]
