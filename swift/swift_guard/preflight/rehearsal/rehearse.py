"""Run the checks of `swift-guard rehearse`, and put its report together.

A rehearsal trains the small job with an evaluation and a save, resumes it, and compares one step with a single rank
and with transformers.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

from swift_guard import SwiftGuardError, settings
from swift_guard.portable.support import REFUSAL
from swift_guard.preflight.checks import Check, NotChecked, passed, with_errors_as_faults
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import plan
from swift_guard.preflight.rehearsal import comparison, data_sample, gkd_job, scale_down, small_job, step, training
from swift_guard.preflight.rehearsal.ranks import FAILURE_SEPARATOR, LocalRanks, train_only
from swift_guard.preflight.rehearsal.small_job import SmallJob
from swift_guard.preflight.rehearsal.transformers_check import check as transformers_check
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Json

LAYOUT_TOLERANCE = 1e-3  # the relative difference from a single rank that is allowed. Both runs use fp32
CANNOT_SHOW = (
    'faults of the real kernels or the network, real memory use, '
    'or problems in the real weights or the rest of the data'
)


def make_report(user_job: Job, max_ranks: int | None, sandbox: Sandbox, show_progress: Callable[[str], None]) -> Json:
    """Rehearse the job, and return the report. By default, use as many ranks as fit in this machine's memory."""
    if user_job['rlhf_type'] == 'gkd':
        return gkd_job.make_report(user_job, max_ranks, sandbox, show_progress)

    checked = plan.check_job(user_job, sandbox)
    faults = [vars(fault) for fault in checked.faults]
    if faults:
        return {'ok': False, 'faults': faults, 'warnings': checked.warnings}

    data = data_sample.take(checked.job, sandbox, may_quote_rows=True)
    max_ranks = max_ranks or scale_down.ranks_that_fit()
    small = small_job.make(checked, data, max_ranks, sandbox, native_kernels=False)
    job = small.job
    ranks = LocalRanks(sandbox)

    show_progress(f'Training on {job.world_size} CPU ranks...')
    checks = list(with_errors_as_faults('train', partial(training.run_checks, job, ranks, sandbox.folder)))
    train_check = checks[0]
    if train_check.status == 'fault':
        _raise_unless_job_is_the_cause(train_check, job, ranks)
    else:
        if job.world_size > 1 or settings.BALANCE.get():
            show_progress(f'Comparing a step on {job.world_size} CPU ranks with the same step on one rank...')
            checks += with_errors_as_faults('layout', partial(_compare_with_one_rank, small, ranks))
        show_progress('Comparing a step with transformers...')
        starts_from_mcore = bool(user_job['mcore_model'])
        checks.append(transformers_check.run(job, data, sandbox, max_ranks, starts_from_mcore=starts_from_mcore))

    return {
        'ok': passed(checks),
        'faults': faults,
        'warnings': checked.warnings + data.warnings,
        'ranks': job.world_size,
        'layout': job.layout(),
        'changed': small.changes,
        'checks': [vars(check) for check in checks],
        'cannot_show': CANNOT_SHOW,
        'log': None if passed(checks) else str(sandbox.save_log()),
    }


def _compare_with_one_rank(small: SmallJob, ranks: LocalRanks) -> list[Check]:
    """Run one step in fp32, first on one rank and then on all ranks, and compare the results."""
    folder = ranks.sandbox.folder
    in_fp32 = dataclasses.replace(small, job=step.in_fp32(small.job))
    jobs = step.make_jobs(in_fp32, folder)
    routes = folder / 'routes.npy'

    measure_reference = partial(step.measure, routes=routes)
    reference = ranks.run(jobs.reference, measure_reference)[0]
    measure_layout = partial(step.measure, routes=routes, replay_tolerance=LAYOUT_TOLERANCE, balanced=jobs.balanced)
    measured = ranks.run(jobs.all_ranks, measure_layout)[0]

    tolerances = comparison.Tolerances(LAYOUT_TOLERANCE)
    layout_check = comparison.compare('layout', measured, reference, 'one rank in fp32', tolerances)
    if jobs.balanced:
        return [layout_check, step.balance_check(measured, layout_check)]
    return [layout_check]


def _raise_unless_job_is_the_cause(train_check: Check, job: Job, ranks: LocalRanks) -> None:
    """Raise NotChecked if the training failed because of a limit of the rehearsal.

    The job is the cause only if the shrunken model does train without the job's flags.
    """
    if REFUSAL in train_check.detail:
        # Keep only the refusal. The advice after it is about a setting that the rehearsal has made, not the user.
        rank_error = train_check.detail.partition(FAILURE_SEPARATOR)[2]
        refusal = rank_error.partition(' (SWIFT_GUARD')[0]
        raise NotChecked(f'{refusal}.')

    minimal_job = plan.minimal_job(job).changed(output_dir=str(ranks.sandbox.folder / 'plain'))
    try:
        ranks.run(minimal_job, train_only)
    except SwiftGuardError as error:
        raise NotChecked(f'The shrunken model does not train on a CPU, even with minimal flags. {error}') from None
