"""A second job in the same folder is refused, and a dead job does not block a restart."""

import contextlib
import itertools
import json
import threading
import time
from functools import partial

import pytest

from swift_guard import SwiftGuardError
from swift_guard.run import owner
from tests.harness import faults, long
from tests.harness.training import train, without
from tests.harness.waiting import wait_until

AUTO = {'SWIFT_GUARD_RESUME': 'auto'}


def wait_for(path):
    path.with_name('waiting').touch()
    wait_until(path.exists)


@pytest.mark.parametrize('versioned', [long(False), True])
def test_a_second_copy_is_refused(resumable, tmp_path, versioned):
    flags = {**resumable, 'add_version': versioned, 'save_safetensors': True}
    out = tmp_path / 'out'
    first = faults.start(flags, out, faults.in_save(4, partial(wait_for, tmp_path / 'go')), env=AUTO)
    wait_until((tmp_path / 'waiting').exists)
    (error,) = train(flags, out, env=AUTO).job.errors
    assert f'Another job is running in {out}' in error
    assert f'process {first.job.processes[0].pid} on ' in error
    unpatched = train(flags, out, faults.in_step(4, faults.explode), env=AUTO | without('run-owner'))
    assert "'iteration': '3/5'" in unpatched.job.output
    (tmp_path / 'go').touch()
    first.job.wait().succeeded()  # The second job has not deleted the save in progress.
    assert not list(out.rglob(owner.FILE_NAME))


def leave_an_orphan_and_die():
    import os

    if not os.fork():
        time.sleep(60)
        os._exit(0)
    faults.be_killed()


def test_a_dead_owner_does_not_block(resumable, tmp_path):
    killed = faults.start(resumable, tmp_path, faults.in_step(3, leave_an_orphan_and_die), env=AUTO)
    wait_until(lambda: "'iteration': '2/5'" in killed.job.output and 'killed by SIGKILL' in killed.job.output)
    try:
        assert 'Resuming from' in train(resumable, tmp_path, env=AUTO).job.succeeded().output
    finally:
        killed.job.kill()


@contextlib.contextmanager
def owned_from_afar(folder):
    """Send the heartbeats of a job on another machine, whose lock this machine cannot see."""
    path = folder / owner.FILE_NAME
    ended = threading.Event()

    def write_heartbeat(beat):
        with path.open('r+') as file:  # In place, as a real owner writes, so that a reader never finds the file empty.
            json.dump({'host': 'far', 'pid': 7, 'space': 'far', 'beat': str(beat).zfill(6)}, file)

    def send_heartbeats():
        for beat in itertools.count(1):
            if ended.wait(0.05):
                return
            write_heartbeat(beat)

    path.touch()
    write_heartbeat(0)
    sender = threading.Thread(target=send_heartbeats)
    sender.start()
    try:
        yield
    finally:
        ended.set()
        sender.join()


def test_an_owner_on_another_machine_is_detected_by_its_heartbeat(tmp_path, monkeypatch):
    with owned_from_afar(tmp_path), pytest.raises(SwiftGuardError, match='process 7 on far'):
        owner.require_free(tmp_path)
    monkeypatch.setattr(owner, 'BEAT_SECONDS', 0.05)
    assert not owner.someone_else_owns(tmp_path)
