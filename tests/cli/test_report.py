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
    found = as_json(capsys, simulated_run.write(tmp_path / 'run', 1000, 4))
    expected = {'start_up': 240, 'data': 160, 'steps': 1900, 'evaluation': 0, 'saves': 400, 'lost_work': 6}
    assert found['time'] == pytest.approx({**expected, 'between_starts': 500}, abs=0.01)
    assert (found['restarts'], [each['step'] for each in found['spikes']]) == ([500], [333])
    assert [each['rank'] for each in found['slow_ranks']] == [1]
    assert [round(each['saves_seconds']) for each in found['changes']] == [500, 438, 360]


def test_a_large_run_gives_a_small_page_that_keeps_its_spike(tmp_path, capsys):
    folder = simulated_run.write(tmp_path / 'run', 100_000, 1024)
    found = json.loads(report(capsys, '--json', '--html', tmp_path / 'page.html', folder))
    assert (tmp_path / 'page.html').stat().st_size < 1 << 20
    assert (len(found['ranks']), 33_333 in dict(map(tuple, found['series']['loss']))) == (1024, True)


def test_users_text_stays_text_and_the_page_loads_nothing(tmp_path, capsys):
    folder = simulated_run.write(tmp_path / '<b>', 100, 2, host=MARKUP)
    row = {'file': MARKUP, 'line': 3, 'reason': MARKUP, 'suspect': True}
    (folder / 'swift_guard_dropped_rows.jsonl').write_text(json.dumps(row))
    (folder / 'swift_guard_skipped_steps.jsonl').write_text(json.dumps({'step': 4, 'rows': [row]}))
    printed, tags, texts = report(capsys, '--html', tmp_path / 'page.html', folder), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / 'page.html').read_text())
    assert not {'script', 'img', 'b', 'link'} & {name for name, _ in tags}
    assert all(value.startswith('#') for _, pairs in tags for name, value in pairs if name.endswith(('href', 'src')))
    assert sum('<script>alert(1)</script>' in text for text in texts) >= 5
    assert ('\x1b' in printed, len(printed.splitlines()) <= 24) == (False, True)


def test_a_job_that_is_writing_or_was_killed_whole(tmp_path, capsys):
    folder = simulated_run.write(tmp_path / 'out/v0-20260101-000000', 100, 2)
    path = folder / 'swift_guard_timeline.jsonl'
    lines = path.read_bytes().splitlines(keepends=True)[:-5]
    junk = [b'[' * 100_000 + b'\n', b'\xff\n', b'{"event": "step", "time": "x"}\n', b'{"event": 3, "time": NaN}\n']
    path.write_bytes(b''.join([*lines, *junk, b'{"event": "st']))
    assert [as_json(capsys, tmp_path / 'out')[name] for name in ('status', 'step')] == ['running', 98]
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    found = as_json(capsys, tmp_path / 'out')
    assert (found['status'], found['time']['lost_work']) == ('ended without a word', pytest.approx(2 * (3 + 8)))


def test_stocks_log_with_a_resume(tmp_path, capsys):
    def line(step, first):
        speed = {'elapsed_time': f'{10 * (step - first)}s', 'train_speed(s/it)': 10.0}
        return json.dumps(
            {'loss': float('nan') if step == 2 else 1.0, 'grad_norm': 1, 'iteration': f'{step}/6', **speed}
        )

    lines = [*(line(step, 0) for step in (1, 2, 3, 4, 5)), *(line(step, 3) for step in (4, 5, 6))]
    (tmp_path / 'logging.jsonl').write_text('\n'.join(lines))
    found = as_json(capsys, tmp_path)
    assert (found['status'], found['restarts'], found['time']['steps'], found['time']['lost_work']) == (
        'finished',
        [3],
        60,
        20,
    )
    assert found['spikes'] == [{'step': 2, 'of': 'loss', 'factor': None}]
    assert 'only upstream' in report(capsys, '--html', tmp_path / 'page.html', tmp_path)


def test_mistakes_are_named(tmp_path, capsys):
    folder = simulated_run.write(tmp_path / 'run', 100, 2)
    (newer := tmp_path / 'newer').mkdir()
    (newer / 'swift_guard_timeline.jsonl').write_text('{"format_version": 2}')
    for words, message in (
        ([tmp_path / 'gone'], 'is not a folder'),
        ([tmp_path], 'holds no log of a training'),
        ([newer], 'newer swift-guard'),
        (['--html', tmp_path / 'gone/page.html', folder], 'Cannot write'),
    ):
        assert main(['report', *map(str, words)]) == 1
        assert message in capsys.readouterr().err
