"""Say which fixes matter for a job that is about to train, as opposed to those that are merely on."""

from swift_guard import settings
from swift_guard.audit import findings, wording
from swift_guard.audit.facts import JobFacts
from swift_guard.audit.releases import Releases
from swift_guard.log import logger, printable
from swift_guard.patching import patch_named, status
from swift_guard.patching.wrong_results import Severity
from swift_guard.run import record
from swift_guard.upstream import Flags, Json

_BANNER = '!' * 100
_HEADLINE = 'THIS JOB NEEDS A FIX THAT IS OFF. Training continues without it.'


def fixes_for(flags: Flags) -> Json:
    """Return the section `fixes` of swift_guard.json and of `plan`, for a job with these flags in this process.

    `corrected` lists the wrong results that the job is spared, and `missing` those whose patch is off. A patch that is
    on but only warns is in neither list, because it gives its own warning.
    """
    job_record = record.essentials()
    job = JobFacts(flags, Releases(job_record['versions']), record=job_record)
    audit = findings.examine(job)

    missing = []
    for fault in audit.faults:
        if not job.had_on(fault.patch):
            missing.append({**fault.as_json(), 'why_off': _why_off(fault.patch)})
    return {'corrected': [finding.as_json() for finding in audit.corrected], 'missing': missing}


def _why_off(name: str) -> str:
    patch = patch_named(name)
    reason = f'The patch is off: {status.of(patch).reason}'
    if patch.switched_off() and not patch.named_in_disable():
        return f'{reason} Set {settings.ENABLE.name}={name} to turn it on.'
    return reason


def log(fixes: Json) -> None:
    """Log the fixes that matter. All fixes that the job lacks are named in one message."""
    corrections = wording.corrections(fixes['corrected'])
    if corrections:
        logger.info('\n  '.join(['These fixes matter for this job:', *corrections]))

    missing = fixes['missing']
    listed = printable(''.join(f'\n- {wording.missing_fix(fault)}' for fault in missing))
    if any(fault['certain'] and fault['severity'] != Severity.MINOR for fault in missing):
        logger.warning(f'\n{_BANNER}\n{_HEADLINE}{listed}\n{_BANNER}')
    elif missing:
        logger.info(f'This job lacks fixes that are minor, or that may not concern it:{listed}')
