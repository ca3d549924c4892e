"""Say why the run in OUTPUT_DIR failed or hung."""

import json
import time
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.log import printable
from swift_guard.run import completion, report
from swift_guard.telemetry.reporting import jobs


def run(as_json: bool, output_dir: Path, full: bool = False) -> int:
    if not output_dir.is_dir():
        raise SwiftGuardError(f"{output_dir} is not a folder. Give the job's --output_dir.")
    launched = jobs.last_launch(output_dir) or 0
    found = report.newest(output_dir, launched)
    if found is None:
        raise SwiftGuardError(
            f'No failure is on record in {output_dir}. If the job did fail, it was killed as a whole, its disk was '
            "full, or it never got to make this folder: see its log and the scheduler's."
        )
    if as_json:
        print(json.dumps(found, indent=2))
        return 0
    if full:
        print(f'{time.ctime(found["time"])}, from {printable(found["path"])}\n\n{report.render(found)}')
    else:
        print(f'{time.ctime(found["time"])}. For every stack and sample, add --full.\n{report.on_a_screen(found)}')
    markers = output_dir.glob(f'**/checkpoint-*/{completion.FILE_NAME}')
    if any(path.stat().st_mtime > found['time'] for path in markers):
        print('The run went on to save a checkpoint after this.')
    elif launched > found['time']:
        print('There has been another launch since, and no failure is on record for it.')
    return 0
