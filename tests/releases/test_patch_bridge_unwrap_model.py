"""bridge-unwrap-model: ms-swift can be imported with mcore-bridge 1.8."""

from tests.harness.releases import import_trainers, needs_fault
from tests.harness.training import without

pytestmark = needs_fault('bridge-unwrap-model')


def test_ms_swift_can_be_imported():
    assert "cannot import name 'unwrap_model'" in import_trainers(without('bridge-unwrap-model')).stderr
    patched = import_trainers()
    assert patched.returncode == 0, patched.stderr
