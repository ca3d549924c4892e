import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def release_folder(requirement):
    """Where `make install` put one line of requirements/fixtures.txt."""
    folder = Path(sys.prefix, 'fixtures', requirement)
    assert folder.is_dir(), f'{folder} is missing. Run `make install`.'
    return folder


def pretend_installed(folder, distribution, version):
    info = folder / f'{distribution.replace("-", "_")}-{version}.dist-info'
    info.mkdir(parents=True)
    (info / 'METADATA').write_text(f'Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n')
    return {'PYTHONPATH': folder}
