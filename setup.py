import re
from pathlib import Path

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
    install_requires=requirements('runtime'),
    extras_require={extra: requirements(extra) for extra in ('cuda', 'npu', 'vision')},
    entry_points={'console_scripts': ['swift-guard = swift_guard.cli.main:main']},
    cmdclass={'build_py': BuildWithPth},
)
