from swift_guard import settings
from swift_guard.patches.launcher import launcher_signals
from swift_guard.patching import Patch
from swift_guard.upstream import Original

PATCH = Patch(
    group='convenience',
    fault='Hundreds of lines come before the first loss, and warnings drown in them.',
    retire_when='ms-swift has a quiet console.',
    setting=(settings.CONSOLE, 'quiet'),
    requires={launcher_signals.PATCH: "its launcher takes the ranks' output"},
    outside={'launcher-signals': 'it asks for the console when it launches'},
)


@PATCH.wraps('swift.cli.main:cli_main', without_setting=True)
def offer_it(original: Original[None], route_mapping: object = None, is_megatron: bool = False) -> None:
    """A YAML file's ENV block may still change the settings."""
    token = launcher_signals.wants_quiet.set(PATCH.is_on)
    try:
        original(route_mapping, is_megatron)
    finally:
        launcher_signals.wants_quiet.reset(token)
