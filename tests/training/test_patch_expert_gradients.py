import pytest

from tests.harness.training import has_fault, resume_flags, train, without
from tests.matrix.configurations import Configuration

OFF = without('expert-gradients')


@pytest.mark.parametrize('layout', [Configuration('moe', tp=2, sp=True), Configuration('moe', dp=2, etp=2)], ids=str)
def test_experts_learn_from_every_token(bench, layout):
    _, wrong_in_stock = bench.faults(layout, OFF).get('gradients', (0, ''))
    assert ('.experts.' in wrong_in_stock) == has_fault('expert-gradients')
    assert not bench.faults(layout)


@pytest.mark.long
def test_optimizer_state_moves_between_stock_and_patched(resumable, tiny, tmp_path):
    flags = {**resumable, **tiny('qwen3_moe'), **Configuration('moe', tp=2, sp=True).flags()}
    patched = train(flags, tmp_path / 'patched', ranks=2)
    stock = train(resume_flags(flags, patched.checkpoint(2)), tmp_path / 'stock', ranks=2, env=OFF)
    assert stock.losses[0] == patched.losses[2]
    back = train(resume_flags(flags, stock.checkpoint(4)), tmp_path / 'back', ranks=2)
    assert back.losses == pytest.approx(stock.losses[-1:], rel=0.05)  # stock saves one of its diverged copies
