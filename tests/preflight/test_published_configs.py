"""`rehearse` and `verify` work on real models: published configs, the demo's model, and DeepSeek-V3's dimensions."""

import json
import os

import pytest

from scripts import model_source
from swift_guard.preflight.job import EP
from tests.harness import architectures, datasets, published, real_sizes
from tests.harness.checking import details, report, verify
from tests.harness.nodes import run_python
from tests.harness.ranks import in_process, python_path
from tests.harness.training import OFFLINE

pytestmark = pytest.mark.long

NO_CONFIGS = pytest.mark.skip(
    reason=f'Set {published.VARIABLE} to a folder that has a NAME/config.json for each model, copied from a model hub.'
)
CONFIGS = [pytest.param(file, id=file.parent.name) for file in published.configs()]
# The tests are offline once they have started, so this is the developer's own setting.
HUB_IS_OFF = os.environ.get('HF_HUB_OFFLINE', '0')
DOWNLOAD_THE_DEMO_MODEL = """
import pathlib
from scripts import model_source
model = model_source.find(pathlib.Path.cwd())
print(model.name, model.folder, sep='\\n')
"""


def job_flags(model_flags, rows, folder):
    dataset = datasets.write_jsonl(folder / 'rows.jsonl', rows)
    schedule = {'train_iters': 10, 'global_batch_size': 4}
    return {**OFFLINE, **model_flags, **schedule, 'dataset': dataset, 'output_dir': folder / 'out'}


@pytest.mark.parametrize('config_file', CONFIGS or [pytest.param(None, marks=NO_CONFIGS)])
def test_a_published_config_is_rehearsed(config_file, tmp_path):
    model_flags = in_process(published.build, config_file, tmp_path / 'model')
    rows = datasets.chat_rows(40)
    if json.loads(config_file.read_text(encoding='utf-8'))['model_type'] in architectures.WITH_IMAGES:
        rows = datasets.image_rows(40, tmp_path)

    result = report('rehearse', job_flags(model_flags, rows, tmp_path), ranks=2)
    assert result['ok'], str(result)
    assert 'layout' in details(result, 'ok'), str(result)
    if not (tmp_path / 'model/plain.py').exists():  # transformers has no class for a model that gets plain classes
        assert 'transformers' in details(result, 'ok'), str(result)


@pytest.fixture(scope='module')
def demo_model(tmp_path_factory):
    """Return the flags that name the demo's model. Download it first if the hub's cache does not have it."""
    env = {'PYTHONPATH': python_path([]), 'HF_HUB_OFFLINE': HUB_IS_OFF, 'MODEL': ''}
    result = run_python(DOWNLOAD_THE_DEMO_MODEL, env=env, cwd=tmp_path_factory.mktemp('demo'))
    assert result.returncode == 0, result.stderr
    name, folder = result.stdout.splitlines()[-2:]
    if name != model_source.REPOSITORY:
        pytest.skip(f'This test needs {model_source.REPOSITORY}. Connect to a model hub, or set HF_ENDPOINT.')
    return {'model': folder, 'model_type': 'llama', 'template': 'chatml'}


def test_the_demo_model_is_rehearsed(demo_model, tmp_path):
    result = report('rehearse', job_flags(demo_model, datasets.chat_rows(40), tmp_path), ranks=2)
    assert result['ok'], str(result)
    assert 'layers from 30 to 2' in result['changed']


def test_the_demo_model_is_verified(demo_model, tmp_path):
    result = verify(job_flags(demo_model, datasets.chat_rows(40), tmp_path))
    assert result['ok'], str(result)
    assert details(result, 'ok').keys() >= {'transformers', 'kernels', 'layout'}, str(result)


def test_deepseek_v3_is_verified(tmp_path):
    model_flags = in_process(architectures.build, 'deepseek_v3', tmp_path / 'model', real_sizes.DEEPSEEK_V3)
    result = verify({**job_flags(model_flags, datasets.chat_rows(40), tmp_path), EP: 2})
    assert result['ok'], str(result)
    assert 'layers from 61 to 2' in result['changed']
    assert details(result, 'ok').keys() >= {'transformers', 'kernels', 'layout'}, str(result)
