from swift_guard.patching import Patch

PATCH = Patch(fault='', retire_when='')
