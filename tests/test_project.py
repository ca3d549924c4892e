"""The repository keeps its own rules: each patch has a test, and generated files are current."""

import subprocess
import sys

import pytest

from scripts.locations import regression_test_of
from swift_guard.patches import AREAS
from tests.harness import ROOT
from tests.harness.checkouts import checkout
from tests.harness.nodes import run_python


@pytest.mark.parametrize('area', AREAS)
def test_each_patch_has_a_regression_test_that_switches_it_off(area):
    for patch in AREAS[area]:
        source = (ROOT / regression_test_of(patch.name)).read_text()
        assert f"without('{patch.name}'" in source


def test_generated_docs_are_current():
    result = subprocess.run([sys.executable, '-m', 'scripts.generate_docs', '--check'], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_the_drift_report_names_a_patch_whose_target_has_changed(tmp_path):
    env = checkout(
        tmp_path,
        '4.7.0',
        {'megatron/trainers/base.py': (r'_sorted_checkpoints\(self, \w+', r'_sorted_checkpoints(self, folder')},
    )
    report = run_python('from scripts.drift import main; main()', env=env, cwd=ROOT)
    assert report.returncode == 1
    (line,) = (line for line in report.stdout.splitlines() if line.startswith('- '))
    assert line.startswith('- `whole-checkpoints`')
    assert 'its parameters are (self, folder), not (self, output_dir)' in line
