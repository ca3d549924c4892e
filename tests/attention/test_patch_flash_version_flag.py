"""flash-version-flag: `--attention_backend flash_2` works with a Transformer Engine that predates FlashAttention-4."""

from tests.harness.real_te import OLD_TE
from tests.harness.releases import needs_fault
from tests.harness.training import train, without


@needs_fault('flash-version-flag')
def test_flash_2_can_be_chosen_on_an_older_transformer_engine(flash_sft, hopper, tmp_path):
    flags = {**flash_sft, 'attention_backend': 'flash_2'}
    path = hopper(OLD_TE)
    unpatched = train(flags, tmp_path / 'unpatched', env=without('flash-version-flag'), import_path=path)
    assert "has no attribute 'v4_is_installed'" in unpatched.job.errors[0]

    calls = tmp_path / 'calls'
    train(flags, tmp_path / 'patched', env={'FAKE_CALLS': calls}, import_path=path).job.succeeded()
    assert {line.split()[1] for line in calls.read_text().splitlines()} == {'flash_2'}
