"""ms-swift 4.5.3 trains in fp32, where the model has only one wrapper."""

from tests.harness import release_folder
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import train, without


def test_ms_swift_4_5_3_trains_in_fp32(sft, dpo, tmp_path):
    previous = {'import_path': [release_folder('ms-swift==4.5.3')]}
    unpatched = train(sft, tmp_path / 'unpatched', env=without('fp32-model-access'), **previous)
    assert "has no attribute 'module'" in unpatched.job.errors[0]
    for name, flags in (('sft', sft), ('dpo', dpo)):
        run = train(flags, tmp_path / name, ranks=2, **previous)
        assert_matches(run, reference_history(flags))
        assert run.record['versions']['ms-swift'] == '4.5.3'
