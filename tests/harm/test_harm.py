"""A job that does unusual things ends in the same way, with the same losses, with every patch off and on."""

import signal
from functools import partial

import pytest

from tests.harm import habits
from tests.harm.habits import each_batch, each_save, each_step
from tests.harness import faults
from tests.harness.mounts import needs_mounts
from tests.harness.training import train, without
from tests.supervision.test_patch_watchdog import set_timeout_after_start_up

WORKER = {'dataloader_num_workers': 1, 'dataloader_multiprocessing_context': 'fork'}
SHORT_HANG_TIMEOUT = {'SWIFT_GUARD_HANG_TIMEOUT': 10}
SAVING = {'save_steps': 1, 'save_total_limit': 2}


def job(name, setup, flags=None, *, env=None, nodes=1, quick=False, marks=()):
    """Return one case of the test. A case is long unless it is `quick`."""
    return pytest.param(
        setup, flags or {}, env or {}, nodes, id=name, marks=[*marks, *([] if quick else [pytest.mark.long])]
    )


JOBS = [
    job('ends-a-fork-at-once', each_step(habits.end_a_fork_at_once), quick=True),
    job('pool', each_step(habits.use_a_pool), nodes=2),
    job('process-executor', each_step(habits.use_a_process_executor)),
    job('manager', each_step(habits.use_a_manager)),
    job('decoder-in-a-worker', each_batch(habits.end_a_decoder), WORKER, quick=True),
    job('decoder-in-a-streams-worker', each_batch(habits.end_a_decoder), {**WORKER, 'streaming': True}),
    job('fork-in-a-worker', each_batch(habits.end_a_fork_in_a_worker), WORKER),
    job('signals-of-a-program', each_step(habits.signals_of_a_program)),
    job('state-of-a-fork', each_step(habits.state_of_a_fork), quick=True),
    job('shell', each_step(habits.run_a_shell)),
    job('timed-out-program', each_step(habits.time_out_a_program)),
    job('python-in-a-thread', each_step(habits.compute_in_a_thread), env={'SWIFT_GUARD_HANG_TIMEOUT': 5}),
    job('fork-from-a-thread', each_step(habits.fork_from_a_thread)),
    job('sigterm-handler-for-a-moment', each_step(partial(habits.handle_a_signal, signal.SIGTERM))),
    job('sigterm-handler-from-now-on', each_step(habits.handle_sigterm_from_now_on), {'train_iters': 6}, quick=True),
    job('sigterm-handler-from-the-start', habits.handle_sigterm_from_the_start),
    job('sigusr1-handler', each_step(partial(habits.handle_a_signal, signal.SIGUSR1))),
    job('sampling-profiler', habits.profile_with_a_timer),
    job('event-loop', each_step(habits.run_an_event_loop)),
    job('ignores-sigchld', each_step(habits.ignore_sigchld), {'no_save_optim': True}),
    job('trackers-daemon', habits.start_a_tracker),
    job('ends-its-children-afterwards', habits.end_all_children_afterwards),
    job('closed-stdout', habits.close_stdout),
    job('closed-stdin', habits.close_stdin),
    job('own-faulthandler', each_step(habits.use_faulthandler)),
    job('manual-collection', each_step(habits.collect_by_hand)),
    job('changes-folder', each_step(habits.change_folder), SAVING),
    job('slow-upload-on-save', each_save(partial(faults.read_slowly, 14)), {'save_steps': 2}, env=SHORT_HANG_TIMEOUT),
    job('moves-each-checkpoint-away', each_save(habits.copy_and_delete_checkpoints), SAVING),
    job('paused', each_step(habits.be_paused), env=SHORT_HANG_TIMEOUT),
    job('full-temporary-folder', habits.fill_the_temporary_folder, marks=[needs_mounts]),
    job('augmenting-template', habits.augment_now_and_then, {'train_iters': 12}, quick=True),
]


@pytest.mark.parametrize('setup, flags, env, nodes', JOBS)
def test_the_job_ends_as_in_unpatched_ms_swift(sft, tmp_path, setup, flags, env, nodes):
    def outcome(name, patches):
        setups = [setup, set_timeout_after_start_up] if env else [setup]
        variables = {**env, **patches, 'OUTPUT_DIR': tmp_path / name}
        run = train({**sft, 'train_iters': 3, **flags}, tmp_path / name, *setups, nodes=nodes, env=variables)
        return run.losses, run.job.results

    unpatched = outcome('unpatched', without('all'))
    assert len(unpatched[0]) >= 3
    assert outcome('patched', {}) == unpatched
