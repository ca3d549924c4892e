"""Today's code can read everything that earlier releases of swift-guard stored."""

import json
from pathlib import Path

import pytest

from swift_guard.cli.main import main
from swift_guard.common.origins import PLACE
from tests.harness import released
from tests.harness.ranks import in_process
from tests.harness.training import logged_steps, train


@pytest.fixture(params=sorted(released.ARCHIVES.iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return released.unpack(request.param, tmp_path)


def cached_tables():
    import pyarrow as pa

    from swift_guard.datasets import cache

    files = cache.folder().glob('*.arrow')
    return cache.entries(), {path.name: pa.ipc.open_stream(path).read_all().to_pylist() for path in files}


def test_the_job_resumes_exactly_with_its_reference_and_its_cache(stored):
    env = released.environment(stored)
    entries, tables = in_process(cached_tables, env=env)
    assert sorted((entry['kind'], entry['rows']) for entry in entries) == [('rows', 20), ('tokens', 20)]

    output = train(released.flags(stored), stored / 'out', env=env).job.succeeded().output
    assert f'Resuming from {stored}/out/checkpoint-2.' in output
    assert '0 pairs computed, 20 reused' in output
    losses = [step['loss'] for step in logged_steps(stored / 'out')[-3:]]
    # Another processor may round differently.
    assert losses == pytest.approx(json.loads((stored / 'losses.json').read_text())[2:], rel=1e-5)

    # An entry is keyed by the code that made it, so each is made again.
    def content(rows):
        return repr([{key: value for key, value in row.items() if key not in ('dataset', PLACE)} for row in rows])

    again = [content(rows) for name, rows in in_process(cached_tables, env=env)[1].items() if name not in tables]
    assert sorted(again) == sorted(map(content, tables.values()))


def test_the_failure_report_is_read(stored, capsys):
    assert main(['why', str(stored / 'out')]) == 0
    assert 'at step 4: it raised ZeroDivisionError' in capsys.readouterr().out


def test_the_run_is_reported(stored, capsys):
    assert main(['report', str(stored / 'out')]) == 0
    assert 'Failed at step 3 of' in capsys.readouterr().out


def test_every_released_patch_name_is_accepted(monkeypatch):
    names = Path(__file__).with_name('released_patch_names.txt').read_text().split()
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', ','.join(names))
    assert main(['patches', '--json']) == 0
