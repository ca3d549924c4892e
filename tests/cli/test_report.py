"""`swift-guard report` on simulated runs: its times, its HTML page, and damaged or missing files."""

import json
import os
from html.parser import HTMLParser

import pytest

from swift_guard.cli.main import main
from tests.harness import simulated_run

MARKUP = '</svg><script>alert(1)</script><img src=x>$x^$\x1b[2J'


def report(capsys, *words):
    assert main(['report', *map(str, words)]) == 0
    return capsys.readouterr().out


def as_json(capsys, folder):
    return json.loads(report(capsys, '--json', folder), parse_constant=pytest.fail)


def test_every_second_goes_to_one_part(tmp_path, capsys):
    summary = as_json(capsys, simulated_run.write(tmp_path / 'run', 1000, 4))
    expected = {'start_up': 240, 'data': 160, 'steps': 1900, 'evaluation': 0, 'saves': 400, 'lost_work': 6}
    assert summary['time'] == pytest.approx({**expected, 'between_starts': 500}, abs=0.01)
    assert summary['restarts'] == [500]
    assert [spike['step'] for spike in summary['spikes']] == [333]
    assert [slow['rank'] for slow in summary['slow_ranks']] == [1]
    assert [round(change['saves_seconds']) for change in summary['changes']] == [500, 438, 360]


def test_a_large_run_gives_a_small_page_that_keeps_its_spike(tmp_path, capsys):
    folder = simulated_run.write(tmp_path / 'run', 100_000, 1024)
    summary = json.loads(report(capsys, '--json', '--html', tmp_path / 'page.html', folder))
    assert (tmp_path / 'page.html').stat().st_size < 1 << 20
    assert len(summary['ranks']) == 1024
    assert 33_333 in [step for step, _ in summary['series']['loss']]


def test_users_text_stays_text_and_the_page_loads_nothing(tmp_path, capsys):
    folder = simulated_run.write(tmp_path / '<b>', 100, 2, host=MARKUP)
    row = {'file': MARKUP, 'line': 3, 'reason': MARKUP, 'suspect': True}
    (folder / 'swift_guard_dropped_rows.jsonl').write_text(json.dumps(row))
    (folder / 'swift_guard_skipped_steps.jsonl').write_text(json.dumps({'step': 4, 'rows': [row]}))
    printed = report(capsys, '--html', tmp_path / 'page.html', folder)

    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda *tag: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / 'page.html').read_text())
    assert not {'script', 'img', 'b', 'link'} & {name for name, _ in tags}
    for _, attributes in tags:
        for name, value in attributes:
            if name.endswith(('href', 'src')):
                assert value.startswith('#')
    assert sum('<script>alert(1)</script>' in text for text in texts) >= 5
    assert '\x1b' not in printed
    assert len(printed.splitlines()) <= 24


def test_a_job_that_is_still_writing_or_left_no_exit_record(tmp_path, capsys):
    folder = simulated_run.write(tmp_path / 'out/v0-20260101-000000', 100, 2)
    path = folder / 'swift_guard_timeline.jsonl'
    lines = path.read_bytes().splitlines(keepends=True)[:-5]
    junk = [b'[' * 100_000 + b'\n', b'\xff\n', b'{"event": "step", "time": "x"}\n', b'{"event": 3, "time": NaN}\n']
    path.write_bytes(b''.join([*lines, *junk, b'{"event": "st']))
    summary = as_json(capsys, tmp_path / 'out')
    assert summary['status'] == 'running'
    assert summary['step'] == 98

    for file in folder.iterdir():
        os.utime(file, (0, 0))
    summary = as_json(capsys, tmp_path / 'out')
    assert summary['status'] == 'ended without a word'
    assert summary['time']['lost_work'] == pytest.approx(2 * (3 + 8))
    # The JSON keeps its released value, and people get plain words.
    printed = report(capsys, tmp_path / 'out')
    assert printed.startswith('Ended with no exit record at step 98 of 100')
    assert 'without a word' not in printed


def test_the_log_of_unpatched_ms_swift_with_a_resume(tmp_path, capsys):
    def line(step, first):
        speed = {'elapsed_time': f'{10 * (step - first)}s', 'train_speed(s/it)': 10.0}
        return json.dumps(
            {'loss': float('nan') if step == 2 else 1.0, 'grad_norm': 1, 'iteration': f'{step}/6', **speed}
        )

    lines = [*(line(step, 0) for step in (1, 2, 3, 4, 5)), *(line(step, 3) for step in (4, 5, 6))]
    (tmp_path / 'logging.jsonl').write_text('\n'.join(lines))
    summary = as_json(capsys, tmp_path)
    assert summary['status'] == 'finished'
    assert summary['restarts'] == [3]
    assert summary['time']['steps'] == 60
    assert summary['time']['lost_work'] == 20
    assert summary['spikes'] == [{'step': 2, 'of': 'loss', 'factor': None}]
    assert 'only upstream' in report(capsys, '--html', tmp_path / 'page.html', tmp_path)


def test_mistakes_are_named(tmp_path, capsys):
    folder = simulated_run.write(tmp_path / 'run', 100, 2)
    newer = tmp_path / 'newer'
    newer.mkdir()
    (newer / 'swift_guard_timeline.jsonl').write_text('{"format_version": 2}')
    for words, message in (
        ([tmp_path / 'gone'], 'is not a folder'),
        ([tmp_path], 'holds no log of a training'),
        ([newer], 'newer swift-guard'),
        (['--html', tmp_path / 'gone/page.html', folder], 'Cannot write'),
    ):
        assert main(['report', *map(str, words)]) == 1
        assert message in capsys.readouterr().err
