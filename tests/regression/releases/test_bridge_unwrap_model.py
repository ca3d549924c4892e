from tests.harness.releases import assert_fixes_the_import, needs_fault

pytestmark = needs_fault('bridge-unwrap-model')


def test_ms_swift_can_be_imported():
    assert_fixes_the_import('bridge-unwrap-model', "cannot import name 'unwrap_model'")
