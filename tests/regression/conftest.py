import pytest

from swift_guard.patches import PATCHES
from swift_guard.patching import status


@pytest.fixture(scope='module', autouse=True)
def skip_where_the_patch_is_off(request):
    """On another stack, a patch may be off because of the installed releases. On the tested stack, none is."""
    name = request.path.stem.removeprefix('test_').replace('_', '-')
    found = status.of(next(patch for patch in PATCHES if patch.name == name))
    if not found.expected:
        pytest.skip(f'{name} is off here. {found.reason}')
