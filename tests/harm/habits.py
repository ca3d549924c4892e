"""Unusual things that the code of real jobs does, such as forking, handling signals or closing stdout.

test_harm.py runs each of these in a job, and compares what it returns with and without the patches.
"""

import asyncio
import concurrent.futures
import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil

FORK = multiprocessing.get_context('fork')


def _every(event, action):
    from swift.megatron.trainers.base import BaseMegatronTrainer

    call_event = BaseMegatronTrainer.call_event
    results = []

    class Callback:
        def __getattr__(self, name):
            return lambda **kwargs: results.append(action()) if name == event else None

    def with_the_callback(trainer, name, **kwargs):
        if not any(isinstance(each, Callback) for each in trainer.callbacks):
            trainer.callbacks.append(Callback())
        call_event(trainer, name, **kwargs)

    BaseMegatronTrainer.call_event = with_the_callback
    return lambda: results


def each_step(action):
    """Return a setup that calls `action` after each step. The rank reports the list of its results."""
    return partial(_every, 'on_step_end', action)


def each_save(action):
    """Return a setup that calls `action` after each save. The rank reports the list of its results."""
    return partial(_every, 'on_save', action)


def _in_the_collator(action):
    from swift.template import Template

    collate = Template.data_collator

    def data_collator(self, batch, **options):
        action()
        return collate(self, batch, **options)

    Template.data_collator = data_collator


def each_batch(action):
    """Return a setup that calls `action` in the collator, which may run in a data loader's worker."""
    return partial(_in_the_collator, action)


def end_a_fork_at_once():
    codes = []
    for _ in range(5):
        child = FORK.Process(target=time.sleep, args=(30,))
        child.start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)
    return codes


def use_a_pool():
    with FORK.Pool(2) as pool:
        return pool.map(abs, [-1, -2])


def use_a_process_executor():
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(abs, -3).result()


def use_a_manager():
    with FORK.Manager() as manager:
        return dict(manager.dict(a=1))


def end_a_decoder():
    decoder = subprocess.Popen(['sleep', '30'])
    decoder.terminate()
    assert decoder.wait(10) == -signal.SIGTERM


def end_a_fork_in_a_worker():
    pid = os.fork()
    if pid == 0:
        time.sleep(30)
        os._exit(0)
    started = time.monotonic()
    os.kill(pid, signal.SIGTERM)
    os.waitpid(pid, 0)
    assert time.monotonic() - started < 20, 'SIGTERM did not end the child'


def signals_of_a_program():
    status = subprocess.check_output(['cat', '/proc/self/status'], text=True, preexec_fn=lambda: None)
    return [line for line in status.splitlines() if line.startswith(('SigBlk', 'SigIgn'))]


def _state_of_this_process(pipe):
    files = [os.readlink(path) for name in os.listdir('/dev/fd') if os.path.exists(path := f'/dev/fd/{name}')]
    handlers = [str(signal.getsignal(number)) for number in (signal.SIGTERM, signal.SIGRTMIN + 3, signal.SIGURG)]
    ours = [file for file in files if 'swift-guard' in file or 'swift_guard' in file]
    pipe.send((ours, handlers, signal.pthread_sigmask(signal.SIG_BLOCK, ()), signal.set_wakeup_fd(-1)))


def state_of_a_fork():
    ours, theirs = FORK.Pipe()
    child = FORK.Process(target=_state_of_this_process, args=(theirs,))
    child.start()
    state = ours.recv()
    child.join()
    return state


def run_a_shell():
    return os.system('exit 3')


def time_out_a_program():
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(['sleep', '30'], timeout=0.05)


def compute_in_a_thread():
    def busy():
        end = time.monotonic() + 3
        while time.monotonic() < end:
            sum(len(str(number)) for number in range(100))

    thread = threading.Thread(target=busy)
    thread.start()
    thread.join()


def fork_from_a_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: subprocess.run(['true'], preexec_fn=lambda: None).returncode).result()


def handle_a_signal(number):
    caught = []
    previous = signal.signal(number, lambda *_: caught.append(number))
    signal.raise_signal(number)
    signal.signal(number, previous)
    return caught


def handle_sigterm_from_now_on():
    caught = []
    signal.signal(signal.SIGTERM, lambda *_: caught.append('caught'))
    signal.raise_signal(signal.SIGTERM)
    time.sleep(0.6)
    return caught


def handle_sigterm_from_the_start():
    signal.signal(signal.SIGTERM, print)
    return lambda: signal.getsignal(signal.SIGTERM) is print


def profile_with_a_timer():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    return lambda: signal.setitimer(signal.ITIMER_REAL, 0)[1]


def run_an_event_loop():
    async def main():
        woken = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, woken.set)
        os.kill(os.getpid(), signal.SIGUSR1)
        await asyncio.wait_for(woken.wait(), 10)
        return 'woken'

    return asyncio.run(main())


def ignore_sigchld():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


def start_a_tracker():
    service = subprocess.Popen(['cat'], stdin=subprocess.PIPE, start_new_session=True)

    def finish():
        service.stdin.close()
        return service.wait(10)

    return finish


def end_all_children_afterwards():
    def clear_up():
        children = [child for child in psutil.Process().children() if child.name() == 'swift-guard']
        for child in children:
            child.terminate()
        return psutil.wait_procs(children, 10)[1]

    return clear_up


def close_stdout():
    sys.stdout = open(os.devnull, 'w')  # noqa: SIM115
    os.close(1)


def close_stdin():
    os.close(0)


def use_faulthandler():
    faulthandler.enable(2)
    faulthandler.dump_traceback_later(1000, file=2)
    faulthandler.cancel_dump_traceback_later()


def collect_by_hand():
    gc.disable()
    time.sleep(0.6)
    gc.collect()
    return gc.isenabled()


def change_folder():
    os.chdir('/')


def copy_and_delete_checkpoints():
    import shutil
    from pathlib import Path

    for checkpoint in Path(os.environ['OUTPUT_DIR']).glob('checkpoint-*'):
        shutil.copytree(checkpoint, checkpoint.parents[1] / f'{checkpoint.parent.name}-copies' / checkpoint.name)
        shutil.rmtree(checkpoint)


def be_paused():
    """Stop this process and all its children for 14 s, once, as `scontrol suspend` would."""
    if not (marker := vars(be_paused)):
        marker['done'] = True
        pids = ' '.join(str(each.pid) for each in (psutil.Process(), *psutil.Process().children(recursive=True)))
        subprocess.run(['sh', '-c', f'kill -STOP {pids}; sleep 14; kill -CONT {pids}'], start_new_session=True)


def fill_the_temporary_folder():
    import tempfile

    from tests.harness.mounts import mount_privately

    folder = f'{os.environ["OUTPUT_DIR"]}-tmp'
    mount_privately(folder, '-t', 'tmpfs', '-o', 'size=4k', 'tmpfs')
    tempfile.tempdir = os.environ['TMPDIR'] = folder
    with open(f'{folder}/ballast', 'wb') as file:
        file.write(bytes(4096))


def augment_now_and_then():
    import random

    from swift.template import Template

    rng = random.Random(1)
    encode = Template.encode

    def augmenting(self, row, **options):
        if rng.random() < 0.1:
            row = {**row, 'messages': [{'role': 'system', 'content': 'Be loud'}, *row['messages']]}
        return encode(self, row, **options)

    Template.encode = augmenting
