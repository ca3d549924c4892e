"""The diagnosis that follows from given rank statuses, and how `swift-guard why` shows a report."""

import json

import pytest

from swift_guard.cli.main import main
from swift_guard.run import phases, report
from swift_guard.supervision import activity, root_cause
from swift_guard.supervision.inspector import DEAD, RAISED, RUNNING, RankStatus

IN_ALL_REDUCE = [('/site-packages/torch/distributed/distributed_c10d.py', 9, 'all_reduce')]


def status(rank, state=RUNNING, phase=phases.TRAINING, **fields):
    return RankStatus(rank, f'node {rank // 8} (h)', state, phase, 7, **{'stack': IN_ALL_REDUCE, **fields})


def test_the_flight_recorder_tells_who_waits_where_the_stack_cannot():
    at_a_sync = [('/model.py', 3, 'item')]
    statuses = [status(rank, stack=at_a_sync, collective='' if rank == 5 else 'all_gather') for rank in range(16)]
    assert root_cause.diagnose(root_cause.HANG, 60, statuses, [])['verdict'] == (
        'No progress for 60 s, while training, at step 7: rank 5 on node 0 (h) is in item() (model.py:3); '
        'the other 15 wait in all_gather.'
    )


def test_a_follower_is_not_blamed_for_failing_sooner():
    statuses = [status(0, RAISED, followed=True, time=1), status(1, DEAD, signal='SIGSEGV', exit_code=139, time=2)]
    findings = root_cause.diagnose(root_cause.FAILURE, 0, statuses, [])
    assert findings['cause']['rank'] == 1
    assert findings['exit_code'] == 139


@pytest.mark.parametrize('phase, kind', [(phases.TRAINING, root_cause.FAILURE), (phases.STARTING, root_cause.STALL)])
def test_silent_ranks_end_a_stalled_job_unless_they_may_still_be_starting(phase, kind):
    findings = root_cause.diagnose(
        root_cause.STALL, 60, [status(rank, phase=phase) for rank in range(8)], [8, 9, 10, 12]
    )
    assert findings['kind'] == kind
    assert 'No answer from ranks 8-10, 12' in findings['verdict']


def test_a_stall_is_measured_against_the_phases_usual_time(monkeypatch):
    now = [0]
    monkeypatch.setattr(activity.time, 'monotonic', lambda: now[0])
    clock = activity.StallClock(3600)

    def pause_for(seconds, tick=1):
        for _ in range(seconds // tick):
            now[0] += tick
            clock.tick(phases.TRAINING, made_progress=False)

    clock.tick(phases.TRAINING, made_progress=True)
    pause_for(20)
    clock.tick(phases.TRAINING, made_progress=True)

    pause_for(199)
    assert not clock.is_stalled
    assert not clock.is_hung

    pause_for(2)
    assert clock.is_stalled
    assert not clock.is_hung

    pause_for(10_000, tick=10_000)
    assert clock.is_stalled
    assert not clock.is_hung, 'a suspended node is not a hung job'

    pause_for(3400)
    assert clock.is_stalled
    assert clock.is_hung


def test_why_finds_the_newest_conclusive_report_and_prints_no_control_characters(tmp_path, capsys):
    failed = status(3, RAISED, error='OutOfMemoryError: CUDA out of memory \x1b[2J\nTraceback')
    first = report.with_metadata(root_cause.diagnose(root_cause.FAILURE, 0, [failed], []), 3, conclusive=True)
    report.save(first, tmp_path / 'v1-20260101-000000')
    report.save({**first, 'name': '9.json', 'conclusive': False, 'verdict': 'cut off'}, tmp_path / 'v1-20260101-000000')
    assert main(['why', str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert 'rank 3 on node 0 (h) failed first' in text
    assert 'Remedy: Lower `--micro_batch_size`' in text
    assert '\x1b' not in text
    assert main(['why', '--json', str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out)['format_version'] == 1


@pytest.mark.parametrize(
    'content, message',
    [(None, 'No failure is on record'), ('[' * 100_000, 'is damaged'), ('{"format_version": 2}', 'newer swift-guard')],
    ids=['none', 'damaged', 'newer'],
)
def test_why_explains_a_missing_report(tmp_path, capsys, content, message):
    if content:
        (tmp_path / report.FOLDER).mkdir()
        (tmp_path / report.FOLDER / '1.json').write_text(content)
    assert main(['why', str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_why_fits_a_screen_unless_asked_for_more(tmp_path, capsys):
    frames = ''.join(f'  File "/x/site-packages/{"deep/" * 40}f{n}.py", line {n}, in g\n    g()\n' for n in range(50))
    failed = status(3, RAISED, error=f'OutOfMemoryError: CUDA out of memory {"x " * 400}\nTraceback\n{frames}')
    failed.batch = '\n'.join(['  rows ' + 'y' * 500] * 8)
    others = [status(rank, RAISED, error=f'E: {rank}', followed=True) for rank in range(4, 40)]
    report.save(
        report.with_metadata(root_cause.diagnose(root_cause.FAILURE, 0, [failed, *others], []), 3, conclusive=True),
        tmp_path,
    )
    assert main(['why', str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24, lines
    assert max(map(len, lines)) <= 120, lines
    assert lines[-1].endswith('.'), lines
    assert main(['why', '--full', str(tmp_path)]) == 0
    assert capsys.readouterr().out.count('f49.py') == 1
