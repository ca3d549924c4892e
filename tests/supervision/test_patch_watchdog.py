"""The watchdog ends a job that hangs or crashes, names the rank at fault, and leaves slow work alone."""

import re
import time
from functools import partial

import pytest

from swift_guard.cli.main import main
from swift_guard.run import phases, report
from tests.harness import faults, long
from tests.harness.datasets import chat_rows, write_jsonl
from tests.harness.probes import count_as_upstream
from tests.harness.training import train, without
from tests.harness.waiting import wait_until

QUICK = {'SWIFT_GUARD_HANG_TIMEOUT': 8}


@pytest.fixture
def why(capsys):
    def ask(run):
        assert main(['why', '--full', str(run.output_dir)]) == 0
        return capsys.readouterr().out

    return ask


def set_timeout_after_start_up():
    """Report progress until training begins. On a busy test machine, start-up can take longer than the timeout."""
    import threading

    from swift_guard.supervision import rank_monitor

    def report_progress():
        while not rank_monitor.shared or rank_monitor.shared.read('phase') != phases.TRAINING:
            time.sleep(0.2)
            if rank_monitor.shared:
                rank_monitor.shared.progress_count += 1

    threading.Thread(target=report_progress, daemon=True).start()


def test_unpatched_ms_swift_hangs_and_prints_nothing(sft, tmp_path):
    run = faults.start(
        sft, tmp_path, faults.in_step(2, faults.be_suspended, 1), nodes=2, env=QUICK | without('watchdog')
    )
    wait_until(lambda: "'iteration': '1/5'" in run.job.output)
    assert run.job.wait(timeout=12).exit_codes == [None, None]
    assert 'No progress' not in run.job.output


@pytest.mark.parametrize(
    'action, seen',
    [(faults.hold_the_gil, r'is in hold_the_gil\(\) \(faults.py:\d+\)'), long(faults.be_suspended, 'is suspended .*')],
    ids=['gil', 'sigstop'],
)
def test_a_hang_is_named_and_ended(sft, tmp_path, why, action, seen):
    setups = faults.in_step(3, action, rank=2), set_timeout_after_start_up
    run = train({**sft, 'micro_batch_size': 1}, tmp_path, *setups, ranks=2, nodes=2, env=QUICK)
    assert all(run.job.exit_codes)
    diagnosis = rf'while training, at step 3: rank 2 on node 1 \(.*\) {seen}; the other 3 wait in all_reduce\.'
    for first_of_its_node in (0, 2):
        assert re.search(rf'(?s)WARNING[^\n]*No progress.*ERROR[^\n]*{diagnosis}', run.job.log(first_of_its_node))
    assert re.search(diagnosis, why(run))


def crash_in_evaluation():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    from swift_guard.supervision import rank_monitor

    get_batch = BaseMegatronTrainer.get_batch
    counts = []

    def get_batch_and_crash(trainer, *args):
        batch = get_batch(trainer, *args)
        if not trainer.unwrapped_models[0].training:
            counts.append(rank_monitor.shared.progress_count)
            if len(counts) == 2:
                raise ValueError(f'The watchdog saw progress: {counts[1] > counts[0]}')
        return batch

    count_as_upstream(__file__)
    BaseMegatronTrainer.get_batch = get_batch_and_crash


def test_a_crash_in_evaluation_names_validation_rows(sft, tmp_path, why):
    rows = [{'messages': [row['messages'][0], {'role': 'assistant', 'content': 'held out'}]} for row in chat_rows(6)]
    flags = {**sft, 'train_iters': 1, 'val_dataset': write_jsonl(tmp_path / 'val.jsonl', rows)}
    text = why(train(flags, tmp_path / 'out', crash_in_evaluation))
    assert 'saw progress: True' in text
    assert re.search(r'rows \[2, 3\] of the validation dataset.*held out', text)
    assert 'of the prepared dataset' not in text


@pytest.mark.long
def test_a_segfault_in_one_of_8_ranks(sft, tmp_path, why):
    flags = {**sft, 'micro_batch_size': 1, 'tensor_model_parallel_size': 2}
    run = train(flags, tmp_path, faults.in_step(2, faults.segfault, rank=5), ranks=4, nodes=2)
    assert all(run.job.exit_codes)
    text = why(run)
    assert re.search(r'rank 5 on node 1 \(.*\) failed first, while training, at step 2: it was killed by SIGSEGV', text)
    assert 'in segfault()' in text.splitlines()[2]
    response = sft['dataset'].read_text().splitlines()[6].rpartition('"content": "')[2].partition('"')[0]
    assert re.search(rf'rows \[6\] .* responses begin with .{re.escape(response[:32])}', text)
    assert 'Remedy: Native code crashed' in text
    assert report.newest(tmp_path)['exit_code'] == 139
    assert all('rank 5 on node 1' in run.job.log(rank) for rank in (0, 4))


@pytest.mark.parametrize(
    'action, seen',
    [(faults.explode, 'raised ValueError: a made-up fault'), (faults.be_killed, 'was killed by SIGKILL, last seen in')],
    ids=['exception', 'sigkill'],
)
def test_the_first_failure_is_distinguished_from_its_followers(sft, tmp_path, why, action, seen):
    flags = {**sft, 'dataloader_num_workers': 1, 'dataloader_multiprocessing_context': 'fork'}
    run = train(flags, tmp_path, faults.in_step(2, action, rank=1), nodes=2)
    assert all(run.job.exit_codes)
    text = why(run)
    assert re.search(rf'rank 1 on node 1 \(.*\) failed first, while training, at step 2: it {seen}', text)
    assert 'rows [5, 7] of the prepared dataset' in text
    assert '\nRank 0: ' in text


def compile_slowly():
    import torch

    def backend(graph, inputs):
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            pass
        return graph

    torch._dynamo.optimize(backend)(lambda x: x + 1)(torch.ones(1))


@pytest.mark.long
def test_slow_work_is_not_ended(sft, tmp_path):
    slow_save = faults.in_save(5, partial(faults.read_slowly, 10))
    setups = faults.in_step(2, compile_slowly, rank=1), slow_save, set_timeout_after_start_up
    started = time.monotonic()
    run = train(sft, tmp_path, *setups, nodes=2, env=QUICK)
    assert len(run.losses) == 5
    assert time.monotonic() - started > 20, 'the slow work did not run'


def compile_in_another_thread():
    import threading

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    thread.join()


@pytest.mark.long
def test_compiling_in_the_backward_thread_is_progress(sft, tmp_path):
    run = train(sft, tmp_path, faults.in_step(2, compile_in_another_thread), set_timeout_after_start_up, env=QUICK)
    assert len(run.losses) == 5


def raise_beside_a_thread():
    import threading

    threading.Thread(target=time.sleep, args=(1000,)).start()
    faults.explode()


def hurry_the_exit():
    from swift_guard.supervision import watchdog

    watchdog.EXIT_AFTER_A_FAILURE_SECONDS = 2


def test_a_failed_rank_that_cannot_exit_is_ended(sft, tmp_path):
    job = train(sft, tmp_path, faults.in_step(2, raise_beside_a_thread), hurry_the_exit, timeout=60).job
    assert job.exit_codes == [-9]
    assert re.search(r'(?s)a made-up fault.*has kept rank 0 .* from exiting.*Ending ', job.output)


def kill_the_watchdog():
    import psutil

    min(psutil.Process().children(), key=psutil.Process.create_time).kill()
    time.sleep(1.5)


def test_a_watchdog_that_dies_says_so(sft, tmp_path):
    output = train(sft, tmp_path, faults.in_step(2, kill_the_watchdog)).job.succeeded().output
    assert re.search(r"swift-guard's watchdog of rank 0 .* was killed by signal 9", output)
