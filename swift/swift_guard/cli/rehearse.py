"""Train, evaluate, save and resume a job on CPU ranks, with a shrunken model. Give it the job's own command."""

from swift_guard.cli.output import check_and_show, progress_messages, say, show_checks
from swift_guard.errors import SwiftGuardError
from swift_guard.upstream import Json

_MAX_RANKS_LIMIT = 256  # the largest value of --max-ranks


def run(as_json: bool, max_ranks: int | None, words: list[str]) -> int:
    """Rehearse the job whose command is `words`, print the report, and return the exit code."""
    return check_and_show(lambda: _make_report(words, max_ranks), _show_report, as_json)


def _make_report(words: list[str], max_ranks: int | None) -> Json:
    """Check the --max-ranks option, and rehearse the job in a sandbox."""
    from swift_guard.preflight import sandbox
    from swift_guard.preflight.rehearsal import rehearse

    if max_ranks is not None and not 1 <= max_ranks <= _MAX_RANKS_LIMIT:
        raise SwiftGuardError(f'--max-ranks {max_ranks} is not valid. Use a number from 1 to {_MAX_RANKS_LIMIT}.')
    with progress_messages() as show_progress, sandbox.entered(words, accept_gkd=True) as (job, job_sandbox):
        return rehearse.make_report(job, max_ranks, job_sandbox, show_progress)


def _show_report(report: Json) -> None:
    """Print the ranks, the checks and the conclusion."""
    print(f'{report["ranks"]} CPU ranks: {report["layout"]}\n')
    show_checks(report)
    if report['ok']:
        say('OK', f'The job runs. A rehearsal cannot show {report["cannot_show"]}.')
    elif not report.get('not_checked'):
        say(
            'FAULT',
            f'The job failed its rehearsal. See the faults above, and the output of the ranks in {report["log"]}',
        )
