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
        editable = getattr(self, 'editable_mode', False)
        top = self.get_finalized_command('install').install_lib if editable else self.build_lib
        self.copy_file(f'swift/{PTH}', str(Path(top, PTH)))


def requirements(name: str) -> list[str]:
    lines = (line.split('#')[0].strip() for line in (ROOT / 'requirements' / f'{name}.txt').read_text().splitlines())
    return [line for line in lines if line]


def installed_distributions() -> dict[str, metadata.Distribution]:
    """What the target environment has. pip hides it from sys.path during a build, so it is found by its folders."""
    folders = [sysconfig.get_path('purelib'), sysconfig.get_path('platlib')]
    if site.ENABLE_USER_SITE:
        folders.insert(0, site.getusersitepackages())
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=folders):
        found.setdefault(canonicalize_name(distribution.metadata.get('Name') or ''), distribution)
    return found


def would_replace_a_library(line: str, installed: dict[str, metadata.Distribution]) -> bool:
    """Whether pip could change an installed library to satisfy this installed requirement and all that it requires."""
    waiting = [Requirement(line)]
    seen = set()
    if canonicalize_name(waiting[0].name) not in installed:
        return False
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name not in installed:
            # The newest mcore-bridge needs the newest megatron-core.
            if name == 'mcore-bridge' and 'megatron-core' in installed:
                return True
            continue
        if not requirement.specifier.contains(installed[name].version, prereleases=True):
            return True
        for extra in ('', *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                declared = map(Requirement, installed[name].requires or ())
                waiting += [each for each in declared if not each.marker or each.marker.evaluate({'extra': extra})]
    return False


def runtime_requirements() -> list[str]:
    """Leave out what is installed beside libraries that it calls too new or too old. pip would "repair" those."""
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
    extras_require={extra: requirements(extra) for extra in ('cuda', 'npu', 'tested', 'vision')},
    entry_points={'console_scripts': ['swift-guard = swift_guard.cli.main:main']},
    cmdclass={'build_py': BuildWithPth},
)
