"""Run a job on CPU ranks with a shrunken model: train, evaluate, save and resume. Takes the job's own command."""

from swift_guard.cli.output import check_and_show, progress_messages, say, show_checks
from swift_guard.errors import SwiftGuardError
from swift_guard.upstream import Json


def _show(report: Json) -> None:
    print(f'{report["ranks"]} CPU ranks: {report["layout"]}\n')
    show_checks(report)
    if report['ok']:
        say('OK', f'The job runs. A rehearsal cannot show {report["cannot_show"]}.')
    else:
        say('FAULT', f"The job failed its rehearsal. The ranks' output is in {report['log']}")


def _rehearse(words: list[str], max_ranks: int | None) -> Json:
    from swift_guard.preflight import sandbox
    from swift_guard.preflight.rehearsal import rehearse

    if max_ranks is not None and not 1 <= max_ranks <= 256:
        raise SwiftGuardError('--max-ranks must be from 1 to 256.')
    with progress_messages() as tell, sandbox.entered(words) as (job, box):
        return rehearse.perform(job, max_ranks, box, tell=tell)


def run(as_json: bool, max_ranks: int | None, words: list[str]) -> int:
    return check_and_show(lambda: _rehearse(words, max_ranks), _show, as_json)
