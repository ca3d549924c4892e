"""Copies of the installed ms-swift, changed as a later commit might change it."""

import re
import shutil

from swift_guard.patching.versions import code_folder


def checkout(folder, version, changes=None):
    """Copy ms-swift, give the copy this version, and return the environment that imports the copy.

    `changes` maps a file to a regular expression and its replacement.
    """
    package = shutil.copytree(code_folder('ms-swift'), folder / 'swift')
    for file, (old, new) in {
        'version.py': (r"__version__ = '.*'", f"__version__ = '{version}'"),
        **(changes or {}),
    }.items():
        text, count = re.subn(old, new, (package / file).read_text())
        assert count, f'{file} has no {old}'
        (package / file).write_text(text)
    return {'PYTHONPATH': folder}
