"""The fixtures that several tests of the speed-ups share."""

import os
from pathlib import Path

import pytest

from tests.harness import pretend_installed
from tests.harness.fake_npu import ascend_path


@pytest.fixture(scope='session')
def mindspeed(tmp_path_factory):
    """Return the import path of simulated NPUs with the MindSpeed checkout in $MINDSPEED."""
    if not os.environ.get('MINDSPEED'):
        pytest.skip('This test needs a checkout of MindSpeed. Run: make test-long MINDSPEED=path/to/MindSpeed')
    # mcore-bridge reads the record that `pip install -e` would leave.
    installed = pretend_installed(tmp_path_factory.mktemp('installed'), 'mindspeed', '0.16.0')['PYTHONPATH']
    return *ascend_path(Path(os.environ['MINDSPEED']).resolve()), installed
