"""Show only progress, warnings and diagnoses on the console, and keep the full log in a file.

This patch wraps nothing itself. The launcher of `launcher-signals` asks whether it is on, and filters the output.
"""

from swift_guard import settings
from swift_guard.patching import Patch

PATCH = Patch(
    group='convenience',
    fault='Hundreds of lines come before the first loss, and warnings drown in them.',
    retire_when='ms-swift has a quiet console.',
    setting=(settings.CONSOLE, 'quiet'),
    requires={'launcher-signals': "its launcher takes the ranks' output"},
)
