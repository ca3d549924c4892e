"""Find which release of each library will be imported, and compare releases."""

import os
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from swift_guard.patching.locating import package_folder

UNKNOWN = 'unknown'
# Distribution -> its package, and the file in that package that states its release. These libraries often run from a
# clone, or from a vendor's build under another name. pip's records then describe other code, or none.
_SOURCES = {
    'ms-swift': ('swift', 'version.py'),
    'mcore-bridge': ('mcore_bridge', 'version.py'),
    'megatron-core': ('megatron.core', 'package_info.py'),
    'mindspeed': ('mindspeed', '../setup.py'),
    'torch': ('torch', 'version.py'),
    'torch-npu': ('torch_npu', 'version.py'),
    'transformers': ('transformers', '__init__.py'),
    'datasets': ('datasets', '__init__.py'),
    'peft': ('peft', '__init__.py'),
    'fla-core': ('fla', '__init__.py'),
    'triton': ('triton', '__init__.py'),
}
# Matches `__version__ = '4.6.0'`.
_VERSION_LINE = re.compile(r"""^__version__(?:: str)? *= *['"](\d[\w.+-]*)['"]\s*(?:#.*)?$""", re.MULTILINE)
# Matches megatron-core's `MAJOR = 0`, `MINOR = 16` and so on.
_VERSION_PART = re.compile(r"""^(MAJOR|MINOR|PATCH|PRE_RELEASE)(?:: \w+)? *= *(\d+|['"].*?['"])""", re.MULTILINE)


def code_folder(distribution: str) -> Path | None:
    """Return the folder that a library is imported from, or None if it is missing or not in `_SOURCES`."""
    if distribution not in _SOURCES:
        return None
    package, _ = _SOURCES[distribution]
    return package_folder(package)


@cache
def installed_version(distribution: str) -> str | None:
    """Return the version of the code that will be imported: None if there is none, and UNKNOWN if it does not say."""
    folder = code_folder(distribution)
    if folder is None:
        return _recorded_version(name=distribution)
    package, file = _SOURCES[distribution]
    stated = _stated_version(folder / file)
    site_folder = folder.parents[package.count('.')]
    recorded = _recorded_version(name=distribution, path=[str(site_folder)])
    # pip's record beside the code is preferred where the two agree, because it may add the build, as in 2.9.0+cu128.
    if recorded and (not stated or release(recorded) == release(stated)):
        return recorded
    return stated or UNKNOWN


def _recorded_version(**where: object) -> str | None:
    """Return the version in pip's records. `metadata.version` is not used, because MindSpeed replaces it."""
    for distribution in metadata.distributions(**where):  # type: ignore[call-overload]
        return distribution.version
    return None


def _stated_version(file: Path) -> str | None:
    """Read the version from a library's source file, without running that file."""
    if not file.is_file():
        return None
    source = file.read_text(encoding='utf-8', errors='replace')
    parts = {name: value.strip('\'"') for name, value in _VERSION_PART.findall(source)}
    if {'MAJOR', 'MINOR', 'PATCH'} <= parts.keys():
        return '{MAJOR}.{MINOR}.{PATCH}'.format(**parts) + parts.get('PRE_RELEASE', '')
    line = _VERSION_LINE.search(source)
    if line:
        return line[1]
    return None


@cache
def release(version: str) -> tuple[int, ...]:
    """Return a version's numbers. `0.16.0rc1+abc` gives (0, 16, 0), so a vendor's build counts as its release."""
    numbers = []
    match = re.match(r'\d+(\.\d+)*', version)
    if match:
        numbers = [int(part) for part in match.group().split('.')]
    while len(numbers) < 3:
        numbers.append(0)
    return tuple(numbers)


@dataclass(frozen=True)
class Versions:
    """A range of releases of one distribution, from `first` up to but not including `below`."""

    distribution: str
    first: str = ''
    below: str = ''

    def __str__(self) -> str:
        """Return the range as pip writes it, such as `ms-swift>=4.0,<5`."""
        bounds = []
        if self.first:
            bounds.append(f'>={self.first}')
        if self.below:
            bounds.append(f'<{self.below}')
        return self.distribution + ','.join(bounds)

    def match(self) -> bool:
        """Return whether the installed release is in this range. A missing or unknown release is not."""
        return self.includes(installed_version(self.distribution))

    @cache  # noqa: B019  # this is asked at every call of a wrapper
    def includes(self, version: str | None) -> bool:
        if version is None or version == UNKNOWN:
            return False
        if self.below and release(version) >= release(self.below):
            return False
        return release(version) >= release(self.first)


# The tested releases of ms-swift. docs/supported.md lists the stack that each was tested in.
TESTED = ('4.0.2', '4.1.3', '4.2.3', '4.3.2', '4.4.2', '4.5.3', '4.6.0')
# The releases that the patches are written for.
MS_SWIFT = Versions('ms-swift', '4.0')
MCORE_BRIDGE = Versions('mcore-bridge', '1.0')
MEGATRON_CORE = Versions('megatron-core', '0.15')
OLDEST_SUPPORTED = (MS_SWIFT, MCORE_BRIDGE, MEGATRON_CORE)


def unused_megatron_clone() -> str | None:
    """Return a warning if MEGATRON_LM_PATH names a clone that the job does not import.

    Guides for Ascend set this variable, but only older releases of ms-swift read it.
    """
    clone = os.environ.get('MEGATRON_LM_PATH')
    if not clone:
        return None
    folder = code_folder(MEGATRON_CORE.distribution)
    if folder is None:
        imported = 'no Megatron'
    elif folder.resolve() == Path(clone, 'megatron/core').resolve():
        return None
    else:
        imported = f'megatron-core {installed_version(MEGATRON_CORE.distribution)} in {folder}'
    return (
        f'MEGATRON_LM_PATH={clone} has no effect: the job imports {imported}. '
        f'To use the clone, add {clone} to PYTHONPATH.'
    )
