"""Show this machine's device and library versions, and check them. The exit code is 1 if a check finds a fault."""

from dataclasses import asdict

from swift_guard.cli.output import print_json
from swift_guard.patches import PATCHES
from swift_guard.preflight import doctor
from swift_guard.preflight.checks import passed
from swift_guard.run import record


def run(as_json: bool) -> int:
    """Run the checks, print the report, and return the exit code."""
    device = doctor.describe_device()
    versions = record.versions()
    if not as_json:
        for name, value in {'device': device, **versions}.items():
            print(f'{name:<20}{value or "not installed"}')
        print(flush=True)

    # Under a small profile, one line for each of these would bury the faults. The JSON output still has them all.
    left_out = {patch.name for patch in PATCHES if patch.switched_off()}
    checks = []
    for check in doctor.run_checks(device):
        checks.append(check)
        if as_json or check.name in left_out:
            continue
        # Some checks take minutes, so each result is printed as soon as it is known.
        print(f'{check.status:<9}{check.name}: {check.detail}', flush=True)
        if check.name == 'patches' and left_out:
            print(
                f'{"ok":<9}profile: SWIFT_GUARD_PROFILE or SWIFT_GUARD_DISABLE turns off {len(left_out)} patches. '
                '`swift-guard patches` lists them.'
            )

    healthy = passed(checks)
    if as_json:
        print_json(
            {'device': device, 'versions': versions, 'checks': [asdict(check) for check in checks], 'ok': healthy}
        )
    return 0 if healthy else 1
