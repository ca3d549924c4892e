"""Asking a rank for its stack never harms it. The long test asks 5,000 times on each Python in $PYTHONS."""

import os
import subprocess
import sys

import pytest

from tests.harness import ROOT

# This script needs only psutil, so that other interpreters can run it. It changes nothing but the sampler's interval.
ASK_AGAIN_AND_AGAIN = """
import gc, os, sys, threading, time
from swift_guard.supervision import stack_dumps
from swift_guard.supervision import shared_state
from swift_guard.supervision import stack_sampler
from swift_guard.supervision import inspector

def descend(depth):
    garbage = [threading.local()]
    garbage.append(garbage)
    return descend(depth - 1) if depth else sum(len(str(number)) for number in range(20))

def backward():
    while not shared.run_ended:
        descend(30)

stack_sampler.INTERVAL_SECONDS = 0.002
sys.setswitchinterval(0.0005)
gc.set_threshold(1)
shared = shared_state.SharedState.allocate()
dumps = stack_dumps.StackDumps()
rank_inspector = inspector.RankInspector(shared, dumps)
if os.fork() == 0:
    while not shared.read('last_stack'):
        time.sleep(0.01)
    seen = sum(bool(rank_inspector.status(idle=True, ending=False).stack) for _ in range(int(sys.argv[1])))
    os.write(1, f'{seen} {len(dumps.read_requested_dump())}'.encode())
    shared.run_ended = True
    os._exit(0)
dumps.install()
with stack_sampler.running(shared):
    thread = threading.Thread(target=backward)
    thread.start()
    thread.join()
"""


def ask(python, times):
    import psutil

    path = f'{ROOT / "swift"}{os.pathsep}{os.path.dirname(psutil.__path__[0])}'
    env = {'PYTHONPATH': path, 'SWIFT_GUARD_DEVICE': 'cpu'}
    result = subprocess.run(
        [python, '-c', ASK_AGAIN_AND_AGAIN, str(times)], env=env, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    # Every request got a stack, and faulthandler wrote 0 bytes.
    assert result.stdout == f'{times} 0', result.stderr


def test_python_in_another_thread():
    ask(sys.executable, 300)


@pytest.mark.long
@pytest.mark.parametrize('python', os.environ.get('PYTHONS', sys.executable).split())
def test_5000_warnings(python):
    ask(python, 5000)
