"""An fp32 job can offload its optimizer and can resume."""

from tests.harness.reference import assert_matches, reference_history
from tests.harness.releases import needs_fault
from tests.harness.training import RESUMABLE, train, without

pytestmark = needs_fault('fp32-optimizer-shards')

OFF = without('fp32-optimizer-shards')


def test_offload(sft, tmp_path):
    flags = {**sft, 'optimizer_cpu_offload': True, 'optimizer_offload_fraction': 0.5}
    assert "can't optimize a non-leaf Tensor" in train(flags, tmp_path / 'unpatched', env=OFF).job.errors[0]
    assert_matches(train(flags, tmp_path / 'patched'), reference_history(sft))


def test_resume(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'save_steps': 2, 'save_safetensors': False}
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    resume = {**flags, 'mcore_model': uninterrupted.checkpoint(2), 'finetune': False}
    assert 'in-place operation' in train(resume, tmp_path / 'unpatched', env=OFF).job.errors[0]
    assert train(resume, tmp_path / 'patched').losses == uninterrupted.losses[2:]
