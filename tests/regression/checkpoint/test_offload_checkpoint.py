import pytest

from tests.harness.training import BF16, OFFLOAD, resume_flags, train, without

OFF = without('offload-checkpoint')


def test_loaded_weights_survive_the_first_step(resumable, tmp_path):
    flags = {**resumable, **BF16, 'train_iters': 2}
    flags['mcore_model'] = train(flags, tmp_path / 'first').checkpoint(2)
    expected = pytest.approx(train(flags, tmp_path / 'on-device').losses, rel=1e-2)
    stock = train({**flags, **OFFLOAD}, tmp_path / 'stock', env=OFF)
    assert any(stock.job.exit_codes) or stock.losses != expected  # what it writes back was never initialised
    assert train({**flags, **OFFLOAD}, tmp_path / 'patched').losses == expected


def test_resume(resumable, tmp_path):
    flags = {**resumable, **BF16, **OFFLOAD}
    unbroken = train(flags, tmp_path / 'unbroken')
    resume = resume_flags(flags, unbroken.checkpoint(2))
    stock = train(resume, tmp_path / 'stock', env=OFF)
    assert any(stock.job.exit_codes) or stock.losses != unbroken.losses[2:]
    assert train(resume, tmp_path / 'patched').losses == unbroken.losses[2:]
