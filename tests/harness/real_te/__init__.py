"""Transformer Engine's own Python code on CPU ranks. Only the compiled extensions, its own and apex's, are faked.

site/ runs loader.py at start-up. extension.py is the fake extension, and takes its kernels from the other files.
"""

from pathlib import Path

from tests.harness import release_folder

OLD_TE, NEW_TE = '2.12.0', '2.21.0'


def import_path(version):
    """Return the import path on which a rank loads this release of Transformer Engine."""
    return Path(__file__).parent / 'site', release_folder(f'transformer-engine=={version}')
