"""dataset-reuse: a later launch reuses the tokens, but never after one of their inputs has changed."""

import os
import shutil

import pytest

from tests.harness.preparing import prepare
from tests.harness.training import without

PLUGIN = 'import os\nfrom swift.template import Template\nTemplate._get_system = lambda *_: os.environ.get("PROMPT")\n'


@pytest.fixture
def launch(chat, tmp_path):
    """Return a function that prepares the data, and returns (the rows, whether the tokens were reused)."""
    (tmp_path / 'plugin.py').write_text(PLUGIN)
    flags = {**chat, 'external_plugins': tmp_path / 'plugin.py'}
    flags.update(
        dataset=shutil.copy(chat['dataset'], tmp_path / 'rows.jsonl'),
        model=shutil.copytree(chat['model'], tmp_path / 'model'),
    )

    def run(env=None, **changes):
        env = {'SWIFT_GUARD_STORE_TOKENS': 'always', **(env or {})}
        job = prepare({**flags, **changes}, tmp_path, env=env).succeeded()
        return job.results[0]['rows'], 'Reusing the tokens' in job.output

    return run


def test_a_second_launch_reuses_the_first(launch, tmp_path):
    rows, reused = launch()
    assert not reused
    assert launch(without('dataset-reuse')) == (rows, False)
    assert launch() == (rows, True)
    assert launch(load_from_cache_file=False) == (rows, False)
    for file in tmp_path.rglob('swift_guard/v1/*.json'):
        os.truncate(file.with_suffix('.arrow'), 100)
    assert launch() == (rows, False)


def edit(path, old, new):
    """Replace the last occurrence of `old` in the file, and keep the file's modification time."""
    before = path.stat()
    text = path.read_text()
    assert old in text
    start, _, end = text.rpartition(old)
    path.write_text(start + new + end)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_changed_input_is_never_a_hit(launch, tmp_path):
    rows, _ = launch()
    edit(tmp_path / 'rows.jsonl', 'cat', 'cow')
    changed, reused = launch()
    assert changed != rows
    assert not reused
    edit(tmp_path / 'plugin.py', 'import os', 'import os ')
    assert not launch()[1]
    edit(tmp_path / 'model/tokenizer.json', '"<|video_pad|>"', '"<|video_pod|>"')
    assert not launch()[1]
    assert not launch(max_length=255)[1]
    assert not launch(loss_scale='all')[1]
    assert launch()[1]
    prompted, reused = launch({'PROMPT': 'Only the plugin knows of this'})
    assert prompted != changed
    assert not reused
