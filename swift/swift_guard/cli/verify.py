"""Check a job on its own nodes and devices, with a shrunken model. Run it on every node, with the job's own command."""

from swift_guard.cli.output import check_and_show, progress_messages, say, show_checks
from swift_guard.upstream import Json


def run(as_json: bool, words: list[str]) -> int:
    """Verify the job whose command is `words`, print the report, and return the exit code."""
    return check_and_show(lambda: _make_report(words), _show_report, as_json)


def _make_report(words: list[str]) -> Json:
    from swift_guard.preflight import sandbox
    from swift_guard.preflight.verification.verify import Verification

    with progress_messages() as show_progress, sandbox.entered(words, accept_gkd=True) as (job, job_sandbox):
        return Verification(job, job_sandbox, show_progress).make_report()


def _show_report(report: Json) -> None:
    """Print the ranks, the checks and the conclusion."""
    ranks = f'{report["nodes"]} x {report["ranks"] // report["nodes"]} ranks'
    if report['devices']:
        ranks += f' on {", ".join(report["devices"])}'
    print(f'{ranks}: {report["layout"]}\n')
    show_checks(report)

    if report['ok']:
        say(
            'OK',
            'The job trains the same model as one rank does without parallelism. '
            f'This check cannot show {report["cannot_show"]}.',
        )
    elif not report.get('not_checked'):
        say('FAULT', _describe_failure(report))


def _describe_failure(report: Json) -> str:
    """Name the checks that failed, and the log file if there is one."""
    failed_checks = dict.fromkeys(check['name'] for check in report['checks'] if check['status'] == 'fault')
    if failed_checks:
        text = f'The job failed these checks: {", ".join(failed_checks)}. See the faults above.'
    else:
        text = "The job's flags were refused. See the faults above."
    if report['log']:
        text += f' The output of this node is in {report["log"]}'
    return text
