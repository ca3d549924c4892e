"""The patch engine: it declares, checks and applies changes to upstream. It needs only the standard library.

A patch goes through three stages:

1. Its file declares what it changes and what it needs.
       hooks.py, declarations.py   `Hooks` and `Patch`. Start here.
       events.py, listening.py     named points of a job, such as a step, to which patches listen
       wrong_results.py            which jobs get a wrong result without the patch
       names.py                    how a declaration names something in upstream
       catalogue.py, order.py      the list of all patches, and their order where two meet

2. The engine decides whether the patch is on.
       profiles.py                 what the user has chosen
       compatibility.py, source.py whether the installed source has all that the patch declares
       tested.py, versions.py      whether the installed release is known to have the fault
       route.py                    whether this process runs ms-swift at all
       status.py                   the answer in words, for the log and for `swift-guard patches`

3. When upstream's module is imported, the engine applies the patch.
       importer.py, locating.py    the import finder
       wrapping.py                 puts wrappers around one function

While a job runs, patches use temporary.py to change a name for one block. They ask user_code.py and known_code.py
whether a plugin is involved. docs/writing-a-patch.md shows how to write a patch.
"""

from swift_guard.patching.declarations import Patch, patch_named, registered_patches
from swift_guard.patching.hooks import Hooks, LenientHooks
from swift_guard.patching.names import imported, one_of
from swift_guard.patching.temporary import Overlay, swapped
from swift_guard.patching.versions import MCORE_BRIDGE, MEGATRON_CORE, Versions
from swift_guard.patching.wrong_results import Possibly, Remedy, Severity, Topic, WrongResult

__all__ = [
    'MCORE_BRIDGE',
    'MEGATRON_CORE',
    'Hooks',
    'LenientHooks',
    'Overlay',
    'Patch',
    'Possibly',
    'Remedy',
    'Severity',
    'Topic',
    'Versions',
    'WrongResult',
    'imported',
    'one_of',
    'patch_named',
    'registered_patches',
    'swapped',
]
