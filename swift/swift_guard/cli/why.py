"""Explain why the run in OUTPUT_DIR failed or hung."""

import json
import time
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.log import printable
from swift_guard.run import completion, report
from swift_guard.telemetry.reporting import jobs


def _print_what_followed(output_dir: Path, failure_time: float, last_launch_time: float) -> None:
    """Tell the user if the run has continued since the failure, which may then be out of date."""
    markers = output_dir.glob(f'**/{completion.FOLDER_PREFIX}*/{completion.FILE_NAME}')
    if any(marker.stat().st_mtime > failure_time for marker in markers):
        print('The run saved a checkpoint after this failure.')
    elif last_launch_time > failure_time:
        print('There has been another launch since this failure, and no failure is on record for that launch.')


def run(as_json: bool, output_dir: Path, full: bool = False) -> int:
    """Run `swift-guard why`, and return its exit code."""
    if not output_dir.is_dir():
        raise SwiftGuardError(f'{output_dir} is not a folder. Give the folder that the job wrote its output to.')
    last_launch_time = jobs.last_launch_time(output_dir) or 0
    failure = report.newest(output_dir, last_launch_time)
    if failure is None:
        raise SwiftGuardError(
            f'No failure is on record in {output_dir}. A job can fail without a record, for example if all its '
            'processes are killed at once, its disk is full, it has not created this folder yet, or failure reports '
            "are turned off. See the job's log and the scheduler's log."
        )
    if as_json:
        print(json.dumps(failure, indent=2))
        return 0

    date = time.ctime(failure['time'])
    if full:
        print(f'{date}, from {printable(failure["path"])}\n\n{report.render(failure)}')
    else:
        print(f'{date}. To see all stack traces and data samples, add --full.\n{report.render_summary(failure)}')
    _print_what_followed(output_dir, failure['time'], last_launch_time)
    return 0
