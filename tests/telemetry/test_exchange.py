"""The exchange of step times on a single rank, whose store is in the same process."""

import json
import threading

import pytest

from swift_guard.run.timeline import RANKS_FILE_NAME
from swift_guard.telemetry.comparison import FIELDS, RankInfo
from swift_guard.telemetry.exchange import STEPS_PER_POST, WARM_UP_STEPS, StepTimeExchange


@pytest.fixture
def exchange(tmp_path):
    import torch.distributed  # noqa: F401  The import is slow, and must not count towards the time limit of `close`.

    return StepTimeExchange(RankInfo('host', stage=0, group=0, layers=['dense']), str(tmp_path))


def add_steps(exchange, count):
    for step in range(1, count + 1):
        exchange.add(step, dict.fromkeys(FIELDS, 1.0), is_last_step=step == count)


def test_closing_writes_the_last_steps(exchange, tmp_path):
    add_steps(exchange, 21)
    exchange.close()
    written = json.loads((tmp_path / RANKS_FILE_NAME).read_text())
    assert written['step'] == 21
    assert written['steps'] == 21 - WARM_UP_STEPS


def test_posts_are_dropped_while_the_store_hangs(exchange, monkeypatch):
    store_answers = threading.Event()
    sent = []

    def send(post):
        store_answers.wait(30)
        sent.append(post.number)

    monkeypatch.setattr(exchange, '_send', send)
    monkeypatch.setattr(exchange, '_monitor', None)
    add_steps(exchange, 100 * STEPS_PER_POST)
    store_answers.set()
    exchange.close()
    assert sent[:8] == list(range(8))
    assert len(sent) <= 9  # the queue of eight, and the post that the thread had taken
