"""Which upstream releases will be imported, and which we have tested."""

import os
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from swift_guard.patching.locating import package_folder

UNKNOWN = 'unknown'
# Distribution -> its package, and the file in it that states its release. These are often run from a clone, or
# from a vendor's build under another name, and pip's records then describe other code or none.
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
_STATED = re.compile(r"""^__version__(?:: str)? *= *['"](\d[\w.+-]*)['"]\s*(?:#.*)?$""", re.MULTILINE)
_PART = re.compile(r"""^(MAJOR|MINOR|PATCH|PRE_RELEASE)(?:: \w+)? *= *(\d+|['"].*?['"])""", re.MULTILINE)


def code_folder(distribution: str) -> Path | None:
    return package_folder(_SOURCES[distribution][0]) if distribution in _SOURCES else None


@cache
def installed_version(distribution: str) -> str | None:
    """Of the code that will be imported. None if there is none, and UNKNOWN if it does not say."""
    folder = code_folder(distribution)
    if folder is None:
        return _recorded(name=distribution)
    package, file = _SOURCES[distribution]
    stated = _stated(folder / file)
    beside = _recorded(name=distribution, path=[str(folder.parents[package.count('.')])])
    # A record beside the code may add the build, as in 2.9.0+cu128.
    return beside if beside and (not stated or release(beside) == release(stated)) else stated or UNKNOWN


def _recorded(**where: object) -> str | None:
    """Not from metadata.version, which MindSpeed falsifies."""
    return next((found.version for found in metadata.distributions(**where)), None)  # type: ignore[call-overload]


def _stated(file: Path) -> str | None:
    source = file.read_text(encoding='utf-8', errors='replace') if file.is_file() else ''
    parts = {name: value.strip('\'"') for name, value in _PART.findall(source)}
    if {'MAJOR', 'MINOR', 'PATCH'} <= parts.keys():
        return '{MAJOR}.{MINOR}.{PATCH}'.format(**parts) + parts.get('PRE_RELEASE', '')
    return found[1] if (found := _STATED.search(source)) else None


@cache
def release(version: str) -> tuple[int, ...]:
    """`0.16.0rc1+abc` gives (0, 16, 0): vendors' builds of a release count as that release."""
    numbers = re.match(r'\d+(\.\d+)*', version)
    parts = [int(part) for part in numbers.group().split('.')] if numbers else []
    return tuple(parts + [0] * (3 - len(parts)))


@dataclass(frozen=True)
class Versions:
    """Releases of one distribution, from `first` up to but not including `below`."""

    distribution: str
    first: str = ''
    below: str = ''

    def __str__(self) -> str:
        bounds = [f'{sign}{version}' for sign, version in (('>=', self.first), ('<', self.below)) if version]
        return self.distribution + ','.join(bounds)

    def match(self) -> bool:
        return self._admits(installed_version(self.distribution))

    @cache  # noqa: B019  # asked at every call of a wrapper
    def _admits(self, version: str | None) -> bool:
        if version is None or version == UNKNOWN:
            return False
        too_new = self.below and release(version) >= release(self.below)
        return release(self.first) <= release(version) and not too_new


# The releases of ms-swift in docs/stacks.md.
TESTED = ('4.0.2', '4.1.3', '4.2.3', '4.3.2', '4.4.2', '4.5.3', '4.6.0')
MS_SWIFT = Versions('ms-swift', '4.0')
MCORE_BRIDGE = Versions('mcore-bridge', '1.0')
MEGATRON_CORE = Versions('megatron-core', '0.15')


def unused_megatron_clone() -> str | None:
    """Guides for Ascend set this variable, which only older releases of ms-swift read."""
    named, used = os.environ.get('MEGATRON_LM_PATH'), code_folder(MEGATRON_CORE.distribution)
    if not named or (used and used.resolve() == Path(named, 'megatron/core').resolve()):
        return None
    instead = f'megatron-core {installed_version(MEGATRON_CORE.distribution)} in {used}' if used else 'no Megatron'
    return f'MEGATRON_LM_PATH={named} has no effect: the job imports {instead}. Put that clone on PYTHONPATH.'
