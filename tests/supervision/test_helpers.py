import time

from swift_guard.cluster import waiting
from swift_guard.cluster.children import Helper


def test_a_helper_that_raises_says_so(capfd):
    Helper(lambda: 1 / 0, 'tester').wait(10)
    said = capfd.readouterr().err
    assert "swift-guard's tester has failed" in said
    assert 'ZeroDivisionError' in said


def test_a_deadline_allows_for_a_suspension(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, 'monotonic', lambda: now[0])
    deadline = waiting.Deadline(30)

    def after(seconds):
        now[0] += seconds
        return deadline.passed()

    assert not after(10_000)
    assert [after(1) for _ in range(25)] == [False] * 24 + [True]
