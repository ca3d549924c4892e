import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = Path(sys.prefix, 'fixtures')  # filled by scripts/install_fixtures.py


def long(*values, **options):
    """One case of a parametrized test, left out of `make test`."""
    import pytest  # ranks and benchmarks import this package too

    return pytest.param(*values, marks=pytest.mark.long, **options)


def release_folder(requirement):
    """Where `make install` put one line of requirements/fixtures.txt."""
    folder = FIXTURES / requirement
    assert folder.is_dir(), f'{folder} is missing. Run `make install`.'
    return folder


def pretend_installed(folder, distribution, version, requires=()):
    info = folder / f'{distribution.replace("-", "_")}-{version}.dist-info'
    info.mkdir(parents=True)
    lines = ['Metadata-Version: 2.1', f'Name: {distribution}', f'Version: {version}']
    lines += [f'Requires-Dist: {requirement}' for requirement in requires]
    lines += ['Provides-Extra: megatron'] if 'megatron"' in ''.join(requires) else []
    (info / 'METADATA').write_text('\n'.join(lines) + '\n')
    (info / 'top_level.txt').write_text(distribution.replace('-', '_'))
    return {'PYTHONPATH': folder}


def pretend_clone(folder, distribution, version):
    """A package that holds nothing but its release, stated as upstream states it."""
    parts = zip(('MAJOR', 'MINOR', 'PATCH'), version.split('.'), strict=True)
    file, source = {
        'ms-swift': ('swift/version.py', f"__version__ = '{version}'\n"),
        'megatron-core': ('megatron/core/package_info.py', ''.join(f'{name} = {part}\n' for name, part in parts)),
    }[distribution]
    path = folder / file
    path.parent.mkdir(parents=True)
    path.write_text(source)
    path.with_name('__init__.py').touch()
    return {'PYTHONPATH': folder}
