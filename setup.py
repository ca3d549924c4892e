"""Build swift-guard. Two things here cannot be declared in pyproject.toml.

1. swift_guard.pth must be installed at the top of site-packages, where Python runs it at start-up.
2. The requirements depend on what is already installed, so that pip never replaces a library of a working environment.
"""

import re
import site
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
PTH = 'swift_guard.pth'


class BuildWithPth(build_py):
    """Puts the .pth file at the top of site-packages, in editable installs too."""

    def run(self) -> None:
        super().run()
        if getattr(self, 'editable_mode', False):
            destination = self.get_finalized_command('install').install_lib
        else:
            destination = self.build_lib
        self.copy_file(f'swift/{PTH}', str(Path(destination, PTH)))


def requirements(name: str) -> list[str]:
    """Return the lines of requirements/NAME.txt, without comments."""
    text = (ROOT / 'requirements' / f'{name}.txt').read_text()
    lines = [line.partition('#')[0].strip() for line in text.splitlines()]
    return [line for line in lines if line]


def installed_distributions() -> dict[str, metadata.Distribution]:
    """Return the distributions in the target environment, by name.

    pip hides that environment from sys.path during a build, so its folders are searched directly.
    """
    folders = [sysconfig.get_path('purelib'), sysconfig.get_path('platlib')]
    if site.ENABLE_USER_SITE:
        folders.insert(0, site.getusersitepackages())
    installed: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=folders):
        installed.setdefault(canonicalize_name(distribution.metadata.get('Name') or ''), distribution)
    return installed


def dependencies(distribution: metadata.Distribution, extra: str) -> list[Requirement]:
    """Return what an installed distribution requires on this machine, with this extra or with '' for no extra."""
    declared = [Requirement(line) for line in distribution.requires or ()]
    return [needed for needed in declared if not needed.marker or needed.marker.evaluate({'extra': extra})]


def would_replace_a_library(line: str, installed: dict[str, metadata.Distribution]) -> bool:
    """Return whether this requirement is installed, and pip could replace a library to satisfy its dependencies."""
    to_check = [Requirement(line)]
    seen = set()
    if canonicalize_name(to_check[0].name) not in installed:
        return False
    while to_check:
        requirement = to_check.pop()
        name = canonicalize_name(requirement.name)
        if name not in installed:
            # pip would install the newest mcore-bridge, which needs the newest megatron-core.
            if name == 'mcore-bridge' and 'megatron-core' in installed:
                return True
            continue
        if not requirement.specifier.contains(installed[name].version, prereleases=True):
            return True
        for extra in ('', *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                to_check += dependencies(installed[name], extra)
    return False


def vision_requirements() -> list[str]:
    """Return the lines of requirements/vision.txt, without decord2 where it would overwrite the files of decord."""
    lines = requirements('vision')
    if installed_distributions().keys() & {'decord', 'eva-decord'}:
        return [line for line in lines if Requirement(line).name != 'decord2']
    return lines


def runtime_requirements() -> list[str]:
    """Return the lines of requirements/runtime.txt that are safe to give to pip.

    Users often run ms-swift with libraries that its own requirements call too new or too old. If swift-guard required
    ms-swift there, pip would replace those libraries. So such a requirement is left out.
    """
    installed = installed_distributions()
    return [line for line in requirements('runtime') if not would_replace_a_library(line, installed)]


setup(
    name='swift-guard',
    version=re.findall(r"__version__ = '(.+)'", (ROOT / 'swift/swift_guard/__init__.py').read_text())[0],
    description='A run-time patch set that fixes crashes, hangs and wrong training in ms-swift',
    long_description=(ROOT / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    python_requires='>=3.10',
    package_dir={'': 'swift'},
    packages=find_packages('swift'),
    package_data={'swift_guard': ['py.typed', 'patching/*.json']},
    install_requires=runtime_requirements(),
    extras_require={
        **{extra: requirements(extra) for extra in ('cuda', 'npu', 'tested')},
        'vision': vision_requirements(),
    },
    entry_points={'console_scripts': ['swift-guard = swift_guard.cli.main:main']},
    cmdclass={'build_py': BuildWithPth},
)
