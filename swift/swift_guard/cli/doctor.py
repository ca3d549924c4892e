"""Print this machine's stack and check it. Exits non-zero on a fault."""

from dataclasses import asdict

from swift_guard.cli.output import print_json
from swift_guard.preflight import doctor
from swift_guard.run import record


def run(as_json: bool) -> int:
    device, versions = doctor.describe_device(), record.versions()
    if not as_json:
        for name, value in {'device': device, **versions}.items():
            print(f'{name:<20}{value or "not installed"}')
        print(flush=True)
    checks = []
    for check in doctor.run_checks(device):
        checks.append(check)
        if not as_json:
            print(f'{check.status:<9}{check.name}: {check.detail}', flush=True)
    healthy = all(check.status != 'fault' for check in checks)
    if as_json:
        report = {'device': device, 'versions': versions, 'checks': [asdict(check) for check in checks], 'ok': healthy}
        print_json(report)
    return 0 if healthy else 1
