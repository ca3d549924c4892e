import subprocess
import sys

import pytest

from swift_guard.patches import PATCHES
from tests.harness import ROOT


@pytest.mark.parametrize('patch', PATCHES, ids=lambda patch: patch.name)
def test_each_patch_has_a_regression_test_that_switches_it_off(patch):
    source = (ROOT / f'tests/regression/test_{patch.name.replace("-", "_")}.py').read_text()
    assert f"without('{patch.name}'" in source


def test_generated_docs_are_current():
    result = subprocess.run([sys.executable, ROOT / 'scripts/generate_docs.py', '--check'], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
