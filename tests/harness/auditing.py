"""Ask `swift-guard audit` about a run, in the test's own process."""

from pathlib import Path

from swift_guard.cli.audit import make_report


def audit_of(run, releases=None):
    """Return the report on one run, given as a `Run` or as its folder. `releases` maps libraries to versions."""
    folder = Path(getattr(run, 'output_dir', run))
    report = make_report([folder], releases or {})
    found = [each for each in report['runs'] if each['folder'] == str(folder)]
    assert found, report['skipped']
    assert not [each for each in found[0]['unchecked'] if 'unexpected value' in each['reason']]
    return found[0]


def flagged(run, releases=None):
    """Return the evidence for each patch whose fault the audit finds in the run, whether certain or possible."""
    evidence = {}
    for fault in audit_of(run, releases)['faults']:
        evidence[fault['patch']] = f'{evidence.get(fault["patch"], "")} {fault["evidence"]}'.strip()
    return evidence
