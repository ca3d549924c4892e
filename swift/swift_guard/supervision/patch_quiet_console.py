"""quiet-console: show only progress, warnings and diagnoses on the console, and keep the full log in a file.

Upstream: `cli_main` lets torchrun and all ranks write directly to the terminal.

Problem: hundreds of lines come before the first loss, so warnings are easy to miss.

Fix: with SWIFT_GUARD_CONSOLE=quiet, all output passes through a filter (launcher/console.py). This patch wraps nothing
itself. The launcher of `launcher-signals` checks whether this patch is on.
"""

from swift_guard import settings
from swift_guard.patching import Patch

PATCH = Patch(
    group='convenience',
    fault='Hundreds of log lines come before the first loss, so warnings are easy to miss.',
    retire_when='ms-swift has a quiet console.',
    setting=(settings.CONSOLE, 'quiet'),
    requires={'launcher-signals': "that patch's launcher captures the ranks' output"},
)
