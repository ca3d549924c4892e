"""`make demo` trains with or without a model hub."""

import re
import socket
import sys

import pytest

from tests.harness import ROOT
from tests.harness.nodes import Nodes, run_python
from tests.harness.ranks import python_path

FIND_THE_MODEL = """
import pathlib, sys
from scripts import model_source
print('found', model_source.find(pathlib.Path.cwd()).name)
"""


def find_model(folder, **env):
    return run_python(FIND_THE_MODEL, env={'PYTHONPATH': ROOT, 'HF_HOME': folder / 'hub', **env}, cwd=folder)


@pytest.mark.long
@pytest.mark.parametrize('kind', ['sft', 'dpo'])
def test_without_a_hub_the_demo_trains_a_generated_model(tmp_path, kind):
    env = {'HF_HOME': tmp_path / 'hub', 'MODEL': '', 'PYTHONPATH': python_path([])}
    output = (
        Nodes([sys.executable, '-m', 'scripts.demo', kind, '--output', tmp_path], env=env).wait().succeeded().output
    )
    assert 'Using a small generated model instead' in output
    losses = [float(loss) for loss in re.findall(r'loss ([\d.]+)', output)]
    assert losses[-1] < losses[0] / 2
    before, after = re.findall(r'(?:Before|After): +(.*)', output)
    assert before != after


@pytest.mark.long
def test_a_hub_that_never_answers_is_given_up(tmp_path):
    with socket.create_server(('127.0.0.1', 0)) as silent:
        endpoint = f'http://127.0.0.1:{silent.getsockname()[1]}'
        result = find_model(tmp_path, HF_HUB_OFFLINE=0, HF_ENDPOINT=endpoint, MODEL='')
    assert 'found a generated model' in result.stdout, result.stderr


def test_the_users_folder_is_taken(tiny, tmp_path):
    folder = tiny('qwen3')['model']
    assert find_model(tmp_path, MODEL=folder).stdout == f'found {folder.name}\n'


def test_a_folder_without_a_model_is_refused(tmp_path):
    assert 'is not a folder with a config.json' in find_model(tmp_path, MODEL=tmp_path).stderr
