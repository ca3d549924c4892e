"""A rehearsal: training with an evaluation and a save, a resume, and a comparison with one rank."""

import dataclasses
from collections.abc import Callable
from functools import partial

from swift_guard import SwiftGuardError, settings
from swift_guard.portable.support import REFUSAL
from swift_guard.preflight.checks import Check, NotChecked, attempted, passed
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import plan
from swift_guard.preflight.rehearsal import agreement, miniature, sample, scale, step, training
from swift_guard.preflight.rehearsal.ranks import Ranks
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Json

TOLERANCE = 1e-3
CANNOT_SHOW = 'the real kernels, the network, real memory use, or the real weights and the rest of the data'


def _compare(small: miniature.Miniature, ranks: Ranks) -> list[Check]:
    jobs = step.make(dataclasses.replace(small, job=step.in_fp32(small.job)), ranks.sandbox.folder)
    observe = partial(step.observe, routes=ranks.sandbox.folder / 'routes.npy')
    reference, seen = (
        ranks.run(jobs.reference, observe)[0],
        ranks.run(jobs.together, partial(observe, within=TOLERANCE, balanced=jobs.balanced))[0],
    )
    layout = agreement.check('layout', 'one rank in fp32', seen, reference, agreement.Tolerances(TOLERANCE))
    return [layout, step.balance_check(seen, layout)] if jobs.balanced else [layout]


def _require_a_fair_failure(failure: Check, job: Job, ranks: Ranks) -> None:
    """A failure is the job's only if the shrunken model trains without the job's flags."""
    if REFUSAL in failure.detail:
        raise NotChecked(failure.detail.partition('failed: ')[2].partition(' (SWIFT_GUARD')[0] + '.')
    try:
        ranks.run(
            plan.plainest(job).changed(output_dir=str(ranks.sandbox.folder / 'plain')), lambda own: bool(own.main())
        )
    except SwiftGuardError as error:
        raise NotChecked(f'The shrunken model does not train on a CPU, whatever the flags. {error}') from None


def perform(given: Job, max_ranks: int | None, sandbox: Sandbox, tell: Callable[[str], None]) -> Json:
    checked = plan.check(given, sandbox)
    report: Json = {'faults': [vars(fault) for fault in checked.faults], 'warnings': checked.warnings}
    if checked.faults:
        return {'ok': False, **report}
    rows, ranks = sample.take(checked.job, sandbox, quoting=True), Ranks(sandbox)
    checked.warnings += rows.warnings
    small = miniature.make(checked, rows, max_ranks or scale.ranks_that_fit(), sandbox, for_kernels=False)
    job = small.job
    tell(f'Training on {job.world_size} CPU ranks...')
    checks = list(attempted('train', partial(training.checks, job, ranks, sandbox.folder)))
    if checks[0].status == 'fault':
        _require_a_fair_failure(checks[0], job, ranks)
    elif job.world_size > 1 or settings.BALANCE.get():
        tell(f'Comparing on {job.world_size} CPU ranks...')
        checks += attempted('layout', partial(_compare, small, ranks))
    return {
        'ok': passed(checks),
        **report,
        'ranks': job.world_size,
        'layout': job.layout(),
        'changed': small.changes,
        'checks': [vars(check) for check in checks],
        'cannot_show': CANNOT_SHOW,
        'log': None if passed(checks) else str(sandbox.keep_log()),
    }
