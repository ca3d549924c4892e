"""fsdp-refusal: a job that would fail with the installed Megatron-FSDP is refused, with a remedy."""

from tests.harness.real_te import NEW_TE
from tests.harness.releases import needs_fault
from tests.harness.training import FSDP, without

pytestmark = needs_fault('fsdp-refusal')


def test_the_flag_is_refused_with_its_remedy(sft, backend, tmp_path):
    unpatched = backend(NEW_TE).train({**sft, **FSDP}, tmp_path / 'unpatched', env=without('fsdp-refusal'))
    assert 'isinstance() arg 2 must be a type' in unpatched.job.errors[0]
    patched = backend(NEW_TE).train({**sft, **FSDP}, tmp_path / 'patched')
    assert "Leave the flag out, or run `pip install 'megatron-core<0.20'`" in patched.job.errors[0]
