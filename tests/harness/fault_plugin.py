"""A file for --external_plugins that plants faults in a real `megatron` command.

FAULT=kind,step,rank makes that rank misbehave in that step. If FAULT_DONE names a file, the fault happens only while
that file does not exist, and creates it.

HOLDS names a folder through which a test can pause the job. For each file `hold-STEP` in it, rank 0 renames the file to
`held` in that step, and waits until the test deletes it.
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from tqdm import tqdm

from swift_guard.preflight.rehearsal.ranks import skip_charts
from tests.harness import faults


def fill_the_disk():
    with open(os.environ['BALLAST'], 'wb', buffering=0) as file:
        while file.write(bytes(1 << 16)) == 1 << 16:
            pass


def kill_the_launcher():
    os.kill(os.getppid(), signal.SIGKILL)
    faults.hold_the_gil()


def terminate_and_write_slowly():
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(3)


IN_A_STEP = {
    'kill': faults.be_killed,
    'explode': faults.explode,
    'out-of-memory': faults.run_out_of_memory,
    'segfault': faults.segfault,
    'suspend': faults.be_suspended,
    'sigterm': lambda: os.kill(os.getppid(), signal.SIGTERM),
    'kill-launcher': kill_the_launcher,
}
IN_A_SAVE = {'kill-in-save': faults.be_killed, 'full-disk': fill_the_disk}
# These need --async_save true. They happen in the writing thread, after the step that follows the save.
IN_A_BACKGROUND_SAVE = {
    'kill-in-background-save': faults.be_killed,
    'sigterm-in-background-save': terminate_and_write_slowly,
    'full-disk-in-background-save': fill_the_disk,
}


def once(action):
    """Return `action`, changed so that it runs in only one launch if FAULT_DONE is set."""

    def act():
        if done := os.environ.get('FAULT_DONE'):
            if os.path.exists(done):
                return
            Path(done).touch()
        action()

    return act


def hold(request):
    """Wait until the test deletes the file `held`."""
    held = request.rename(request.with_name('held'))
    with tqdm(desc='Held') as bar:  # the watchdog counts a moving bar as progress
        while held.exists():
            time.sleep(0.1)
            bar.update()


skip_charts()
for request in Path(os.environ['HOLDS']).glob('hold-*') if 'HOLDS' in os.environ else ():
    faults.in_step(int(request.name.removeprefix('hold-')), partial(hold, request))()
if fault := os.environ.get('FAULT'):
    kind, step, rank = fault.split(',')
    if kind in IN_A_STEP:
        faults.in_step(int(step), once(IN_A_STEP[kind]), int(rank))()
    elif kind in IN_A_BACKGROUND_SAVE:
        faults.in_background_save(int(step), once(IN_A_BACKGROUND_SAVE[kind]))()
    else:
        faults.in_save(int(step), once(IN_A_SAVE[kind]))()
