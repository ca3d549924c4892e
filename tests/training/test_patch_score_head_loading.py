"""A saved classification head can be loaded under tensor parallelism."""

from tests.harness.methods import LAYOUTS, method_job
from tests.harness.training import train, without


def test_a_saved_head_loads_under_tensor_parallelism(sft, tmp_path):
    flags = {**method_job('rm', sft, tmp_path), **LAYOUTS['tp2'], 'train_iters': 1}
    unpatched = train(flags, tmp_path / 'unpatched', ranks=2, env=without('score-head-loading'))
    assert "shape '[1, 32]' is invalid" in unpatched.job.errors[0]
    assert len(train(flags, tmp_path / 'patched', ranks=2).losses) == 1
