"""The benchmarks take too long to run here, so these tests check only their command and their imports."""

import sys
from importlib import import_module

import pytest

from scripts.bench import __main__ as command


@pytest.mark.parametrize('name', command.PARTS)
def test_each_part_can_be_imported_and_has_the_listed_sections(name):
    module = import_module(f'scripts.bench.{name}')
    assert callable(module.run)
    assert tuple(getattr(module, 'SECTIONS', ())) == command.PARTS[name].sections


def test_the_help_lists_every_part(monkeypatch, capsys):
    monkeypatch.setattr(sys, 'argv', ['bench', '--help'])
    with pytest.raises(SystemExit):
        command.main()
    printed = capsys.readouterr().out
    assert [name for name in command.PARTS if f' {name} ' not in printed] == []


def test_an_unknown_part_is_refused_before_any_part_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, 'argv', ['bench', 'head', 'balance:nothing'])
    with pytest.raises(SystemExit):
        command.main()
    assert "There is no part 'balance:nothing'" in capsys.readouterr().err
