"""Install into new environments outside the checkout. They borrow this one's dependencies, but not its .pth files."""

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
    folder = tmp_path_factory.mktemp('repository')
    for name in ('swift', 'requirements'):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns('__pycache__', '*.egg-info'))
    for name in ('setup.py', 'pyproject.toml', 'MANIFEST.in', 'README.md', 'LICENSE'):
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


@pytest.mark.parametrize('version', ['4.5.3', '4.7.0.dev0'])
def test_pip_leaves_an_installed_ms_swift_alone(wheel, tmp_path, version):
    words = [
        'install',
        '--dry-run',
        '--no-index',
        '--quiet',
        '--report',
        '-',
        str(wheel),
        '--disable-pip-version-check',
    ]
    result = run_python(
        f'import pip; raise SystemExit(pip.main({words}))', env=pretend_installed(tmp_path, 'ms-swift', version)
    )
    assert result.returncode == 0, result.stderr
    assert {each['metadata']['name'] for each in json.loads(result.stdout)['install']} <= {'swift-guard', 'swift_guard'}


def test_a_broken_install_stops_ms_swift_and_no_other_program(wheel, tmp_path):
    python, site = install(tmp_path / 'venv', wheel)
    assert not (site / 'transformer_engine').exists()
    (site / 'swift_guard/patches/device/backend_check.py').unlink()
    unrelated = run_python('import json', python=python, cwd=tmp_path)
    assert (unrelated.returncode, unrelated.stderr) == (0, '')
    guarded = run_python('try: import swift\nexcept ImportError: pass', python=python, cwd=tmp_path)
    assert guarded.returncode == 1
    assert 'swift-guard is installed but cannot be loaded' in guarded.stderr
