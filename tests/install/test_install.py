"""Install into new environments outside the checkout. They borrow this one's dependencies, but not its .pth files."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.harness import ROOT, long, pretend_installed
from tests.harness.nodes import BIN, Nodes, run_python
from tests.harness.reference import reference_history
from tests.harness.training import argv, logged_steps, patches_on

REPORTING_PLUGIN = """
import json, os, swift_guard
from swift.megatron.arguments.megatron_base_args import MegatronBaseArguments
report = {
    'file': swift_guard.__file__,
    'patches': swift_guard.active_patches(),
    'wrapped': hasattr(MegatronBaseArguments.__post_init__, '__wrapped__'),
}
with open(os.path.join(os.path.dirname(__file__), f'rank{os.environ["RANK"]}.json'), 'w') as file:
    json.dump(report, file)
"""


def run(*command, cwd=None):
    result = subprocess.run([str(word) for word in command], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope='module')
def repository(tmp_path_factory):
    """Return a new git repository with the files that a build needs."""
    folder = tmp_path_factory.mktemp('repository')
    for name in ('swift', 'requirements'):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns('__pycache__', '*.egg-info'))
    for name in ('setup.py', 'pyproject.toml', 'MANIFEST.in', 'README.md', 'CHANGELOG.md', 'LICENSE'):
        shutil.copy(ROOT / name, folder)
    git = ['git', '-c', 'user.name=test', '-c', 'user.email=test@example.invalid']
    for command in (['init'], ['add', '.'], ['commit', '--no-gpg-sign', '-m', 'test']):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope='module')
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp('wheel')
    run(sys.executable, '-m', 'build', '--no-isolation', '--outdir', folder, repository)  # by way of the sdist
    return next(folder.glob('*.whl'))


def install(folder, *requirement):
    """Install the requirement into a new environment, and return its Python and its site-packages."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob('lib/*/site-packages'))
    (site / 'dependencies.pth').write_text(sysconfig.get_path('purelib'))
    python = folder / 'bin/python'
    run(python, '-m', 'pip', 'install', '--no-deps', '--no-index', '--no-build-isolation', '-I', *requirement)
    return python, site


@pytest.mark.parametrize('source', ['wheel', *(long(name) for name in ('git', 'editable'))])
def test_an_install_trains_with_every_rank_patched(sft, repository, wheel, tmp_path, source):
    requirement = {'wheel': [wheel], 'git': [f'git+file://{repository}'], 'editable': ['-e', repository]}[source]
    python, site = install(tmp_path / 'venv', *requirement)
    plugin = tmp_path / 'plugin.py'
    plugin.write_text(REPORTING_PLUGIN)
    flags = {**sft, 'external_plugins': plugin, 'output_dir': tmp_path / 'out'}
    Nodes([python, BIN / 'megatron', 'sft', *argv(flags)], ranks=2).wait().succeeded()

    losses = [step['loss'] for step in logged_steps(tmp_path / 'out')]
    assert losses == pytest.approx(reference_history(sft)['loss'], rel=1e-4)
    for rank in (0, 1):
        report = json.loads((tmp_path / f'rank{rank}.json').read_text())
        assert Path(report['file']).is_relative_to(repository if source == 'editable' else site)
        assert report['patches'] == patches_on()
        assert report['wrapped']


# A user's environment -> its distributions, each with its version and what it requires.
REQUIRED_BY_4_6 = ['transformers<5.20', 'peft<0.21', 'mcore-bridge>=1.6.3; extra == "megatron"']
ENVIRONMENTS = {
    '4.0 without a bridge': {'ms-swift 4.0.2': ['datasets<4'], 'megatron-core 0.15.3': [], 'datasets 3.6.0': []},
    '4.1 with old helpers': {
        'ms-swift 4.1.3': ['mcore-bridge>=1.0.2; extra == "megatron"'],
        'mcore-bridge 1.0.2': [],
        'chardet 5.2.0': [],
        'xopen 1.9.0': [],
    },
    'the newest bridge': {
        'ms-swift 4.6.0': REQUIRED_BY_4_6,
        'mcore-bridge 1.8.0': [],
        'transformers 5.19.0': [],
        'peft 0.20': [],
    },
    'libraries newer than ms-swift allows': {
        'ms-swift 4.6.0': REQUIRED_BY_4_6,
        'transformers 5.27.0': [],
        'peft 0.22.0': [],
    },
    'a core without a bridge': {'ms-swift 4.6.0': REQUIRED_BY_4_6[2:], 'megatron-core 0.15.3': []},
    'ms-swift 5': {'ms-swift 5.0.0.dev0': []},
}
HELPERS = ('chardet', 'filelock', 'matplotlib', 'msgspec', 'psutil', 'xopen', 'xxhash')


@pytest.fixture(scope='module')
def build_tools(tmp_path_factory):
    """Return a folder with the wheels that an isolated build needs, so that pip can run without an index."""
    folder = tmp_path_factory.mktemp('build-tools')
    command = [sys.executable, '-m', 'pip', 'download', '--quiet', '--dest', folder, 'setuptools', 'packaging']
    download = subprocess.run(command, capture_output=True, text=True)
    if 'No matching distribution found' in download.stderr:  # what pip says when it reaches no index
        pytest.skip('This test downloads setuptools. Connect to a network, or set PIP_INDEX_URL to a mirror of PyPI.')
    assert download.returncode == 0, download.stderr
    return folder


@pytest.mark.parametrize('name', [name if 'newer' in name or '4.1' in name else long(name) for name in ENVIRONMENTS])
def test_pip_replaces_no_installed_library(repository, build_tools, tmp_path, name):
    """There is no index, so pip fails if it wants any release that is not installed."""
    venv.create(tmp_path, symlinks=True)
    site = next(tmp_path.glob('lib/*/site-packages'))
    distributions = {}
    for release, needs in ENVIRONMENTS[name].items():
        distribution, version = release.split()
        distributions[distribution] = (version, needs)
    for distribution, (version, needs) in {**dict.fromkeys(HELPERS, ('1.0', [])), **distributions}.items():
        pretend_installed(site, distribution, version, needs)
    pip = [sys.executable, '-m', 'pip', '--python', tmp_path / 'bin/python']
    run(*pip, 'install', '--no-index', '--find-links', build_tools, repository)
    assert len(list(site.glob('*.dist-info'))) == len({*HELPERS, *distributions, 'swift-guard'})


def test_the_wheel_brings_the_stack_and_all_that_we_import(wheel):
    (metadata,) = importlib.metadata.distributions(path=[str(wheel)])
    assert {'ms-swift[megatron]', *HELPERS} <= set(metadata.requires)
    assert 'torch==2.14.1; extra == "tested"' in metadata.requires


def test_a_broken_install_stops_ms_swift_and_no_other_program(wheel, tmp_path):
    python, site = install(tmp_path / 'venv', wheel)
    assert not (site / 'transformer_engine').exists()
    (site / 'swift_guard/placement/patch_backend_check.py').unlink()
    unrelated = run_python('import json', python=python, cwd=tmp_path)
    assert unrelated.returncode == 0
    assert unrelated.stderr == ''
    assert run_python('import megatron', python=python, cwd=tmp_path).returncode == 0
    guarded = run_python('try: import swift\nexcept ImportError: pass', python=python, cwd=tmp_path)
    assert guarded.returncode == 1
    assert 'swift-guard is installed but cannot be loaded' in guarded.stderr
