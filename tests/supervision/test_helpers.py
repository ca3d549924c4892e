"""Helper processes report their own failures, and deadlines pause while the job is suspended."""

import time

from swift_guard.cluster import waiting
from swift_guard.cluster.children import Helper


def test_a_helper_that_raises_says_so(capfd):
    Helper(lambda: 1 / 0, 'tester').wait(10)
    stderr = capfd.readouterr().err
    assert "swift-guard's tester has failed" in stderr
    assert 'ZeroDivisionError' in stderr


def test_a_deadline_allows_for_a_suspension(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, 'monotonic', lambda: now[0])
    deadline = waiting.Deadline(30)

    def passed_after(seconds):
        now[0] += seconds
        return deadline.passed()

    assert not passed_after(10_000)
    # The suspension has counted as 5 s, so 25 s remain.
    for _ in range(24):
        assert not passed_after(1)
    assert passed_after(1)
