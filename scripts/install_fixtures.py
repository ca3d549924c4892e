"""Install the releases in requirements/fixtures.txt, each in a folder of its own inside this Python environment.

Usage: python -m scripts.install_fixtures

`make install` runs this. A test puts such a folder on the import path to try another release of a library.
"""

import subprocess
import sys

from tests.harness import FIXTURES, ROOT


def main() -> None:
    for line in (ROOT / 'requirements/fixtures.txt').read_text().splitlines():
        requirement = line.partition('#')[0].strip()
        if requirement:
            options = ['--quiet', '--upgrade', '--no-deps', '--target', FIXTURES / requirement]
            subprocess.run([sys.executable, '-m', 'pip', 'install', *options, requirement], check=True)


if __name__ == '__main__':
    main()
