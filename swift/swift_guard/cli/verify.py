"""Prove a job on its own ranks and kernels, with a shrunken model. Run it on every node, with the job's own command."""

from swift_guard.cli.output import check_and_show, progress_messages, say, show_checks
from swift_guard.upstream import Json


def _show(report: Json) -> None:
    devices = f' on {", ".join(report["devices"])}' if report['devices'] else ''
    print(f'{report["nodes"]} x {report["ranks"] // report["nodes"]} ranks{devices}: {report["layout"]}\n')
    show_checks(report)
    if report['ok']:
        say('OK', f'The job trains the same model as one rank. This cannot show {report["cannot_show"]}.')
    elif not report.get('not_checked'):
        failed = ', '.join(dict.fromkeys(check['name'] for check in report['checks'] if check['status'] == 'fault'))
        output = f" This node's output is in {report['log']}" if report['log'] else ''
        say('FAULT', f'The job is not proven: see {failed or "the flags"} above.{output}')


def _verify(words: list[str]) -> Json:
    from swift_guard.preflight import sandbox
    from swift_guard.preflight.verification.verify import Verification

    with progress_messages() as tell, sandbox.entered(words) as (job, box):
        return Verification(job, box, tell=tell).perform()


def run(as_json: bool, words: list[str]) -> int:
    return check_and_show(lambda: _verify(words), _show, as_json)
