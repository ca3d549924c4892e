"""A cache entry is not reused by code that may give other rows or tokens."""

import shutil

import pytest

from swift_guard.datasets import cache
from swift_guard.datasets.tokens import token_key
from tests.harness import ROOT
from tests.harness.nodes import run_python
from tests.harness.training import without

PRINT_THE_KEY = (
    'import swift_guard; swift_guard.activate(); from swift_guard.datasets import cache; print(cache._software())'
)


def key(folder, env=None):
    """Return the software's part of a cache key, with swift-guard imported from `folder`."""
    result = run_python(PRINT_THE_KEY, env={'PYTHONPATH': folder, **(env or {})})
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(ROOT / 'swift/swift_guard', tmp_path / 'swift_guard')


@pytest.mark.long
def test_the_key_follows_the_code_that_changes_tokens(package, tmp_path):
    keys = [key(tmp_path)]
    additions = {
        'telemetry/reporting/page.py': '# has no effect on tokens',
        'datasets/patch_message_fields.py': '# edited',
        'datasets/encoding_shortcuts.py': '# edited',
        '__init__.py': "__version__ = '9.0.0'",
    }
    for name, addition in additions.items():
        with (package / name).open('a') as file:
            file.write(f'{addition}\n')
        keys.append(key(tmp_path))
    assert keys[1] == keys[0]
    assert len(set(keys)) == 4
    assert key(tmp_path, without('message-fields')) not in keys


def test_a_plugin_whose_path_starts_with_a_tilde_is_part_of_the_key(tmp_path, monkeypatch):
    """No shell expands the path if it comes from a YAML file."""
    monkeypatch.setenv('HOME', str(tmp_path))
    plugin = tmp_path / 'plugin.py'
    plugin.write_text('# a plugin\n')
    assert token_key._source_digests([], ['~/plugin.py']) == [cache.file_digest(plugin)]
