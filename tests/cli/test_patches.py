"""`swift-guard patches`, and the options of the `swift-guard` command itself."""

import json

import pytest

from swift_guard import __version__
from swift_guard.cli.main import main
from swift_guard.patches import PATCHES
from tests.harness import ROOT
from tests.harness.nodes import run_python


def test_each_patch_is_listed_with_its_status(capsys, monkeypatch):
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', 'backend-check')
    assert main(['patches', '--json']) == 0
    statuses = {row['name']: row['status'] for row in json.loads(capsys.readouterr().out)['patches']}
    assert list(statuses) == [patch.name for patch in PATCHES]
    assert statuses['backend-check'] == 'off'
    assert statuses['fp32-optimizer-shards'] == 'on'
    assert main(['patches']) == 0
    assert 'backend-check: off' in capsys.readouterr().out


def test_a_patch_that_would_do_nothing_is_not_called_on(capsys, monkeypatch):
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', 'watchdog')
    monkeypatch.setenv('SWIFT_GUARD_RESUME', 'auto')
    assert main(['patches', '--json']) == 0
    rows = {row['name']: f'{row["status"]}: {row["reason"]}' for row in json.loads(capsys.readouterr().out)['patches']}
    assert rows['lean-head'] == 'off: SWIFT_GUARD_LEAN_HEAD=1 turns it on.'
    assert rows['preemption'].startswith('off: The patch needs watchdog')
    assert rows['auto-resume'].startswith('on: The patch is compatible with ms-swift')


def test_listing_fails_where_the_pth_file_did_not_run():
    code = 'from swift_guard.cli.main import main; raise SystemExit(main(["patches"]))'
    result = run_python(code, flags=['-S'], env={'PYTHONPATH': ROOT / 'swift'})
    assert result.returncode == 1
    assert 'swift_guard.pth did not run' in result.stderr


def test_no_command_prints_usage(capsys):
    assert main([]) == 2
    assert 'usage: swift-guard' in capsys.readouterr().out


def test_the_version_is_printed_and_has_a_changelog_entry(capsys):
    with pytest.raises(SystemExit):
        main(['--version'])
    assert capsys.readouterr().out == f'swift-guard {__version__}\n'
    assert f'\n## {__version__}\n' in (ROOT / 'CHANGELOG.md').read_text()
