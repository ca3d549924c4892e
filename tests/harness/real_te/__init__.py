"""Transformer Engine's own Python on CPU ranks. Only what is compiled is faked: its extension, and apex's."""

from pathlib import Path

from tests.harness import release_folder

OLD_TE, NEW_TE = '2.12.0', '2.21.0'


def import_path(version):
    return Path(__file__).parent / 'site', release_folder(f'transformer-engine=={version}')
