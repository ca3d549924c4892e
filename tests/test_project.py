import subprocess
import sys

import pytest

from swift_guard.patches import PATCHES
from tests.harness import ROOT
from tests.harness.ranks import in_process


@pytest.mark.parametrize('patch', PATCHES, ids=lambda patch: patch.name)
def test_each_patch_has_a_regression_test_that_switches_it_off(patch):
    source = (ROOT / f'tests/regression/test_{patch.name.replace("-", "_")}.py').read_text()
    assert f"without('{patch.name}'" in source


def test_generated_docs_are_current():
    result = subprocess.run([sys.executable, ROOT / 'scripts/generate_docs.py', '--check'], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def drift_before_and_after_a_change():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    from scripts.drift import drifted

    before = drifted()
    BaseMegatronTrainer._sorted_checkpoints = lambda self, folder: []
    return before, drifted()


def test_the_drift_report_names_a_patch_whose_target_has_changed():
    before, after = in_process(drift_before_and_after_a_change)
    assert before == {}
    assert list(after) == ['whole-checkpoints']
