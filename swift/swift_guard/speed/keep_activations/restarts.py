"""Find out how often the budget must be reduced, because earlier launches of the job have run out of memory."""

import os
from contextlib import suppress
from pathlib import Path

from swift_guard import SwiftGuardError, settings
from swift_guard.run import kept_activations, report


def is_automatic() -> bool:
    """Return whether this launch may have begun without the user, who then had no chance to change the setting."""
    restarted_by_torchrun = os.environ.get('TORCHELASTIC_RESTART_COUNT', '0') != '0'
    return restarted_by_torchrun or settings.RESUME.get() == 'auto'


def reductions_after_failures(output_dir: str) -> int:
    """Return the reductions of the newest failed launch, and one more if that launch ran out of memory.

    The count starts again when the user changes the setting.
    """
    with suppress(SwiftGuardError, OSError):  # a damaged report must not stop the job
        for failure in report.newest_first(report.folder_of_all_launches(Path(output_dir))):
            spending = kept_activations.in_report(failure)
            if spending is None or failure['kind'] == 'stall':
                continue
            if spending.value != settings.KEEP_ACTIVATIONS.get():
                return 0
            if kept_activations.ran_out_of_memory(failure):
                return spending.reductions + 1
            return spending.reductions
    return 0
