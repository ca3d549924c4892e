"""Read the flags and settings of the latest launch in a run's folder.

Rank 0 writes them, so the folder of another node may lack them.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_guard.files import read_json
from swift_guard.run import record, resume
from swift_guard.settings import Setting
from swift_guard.upstream import Json

_UPSTREAM_CALLBACKS = ('print', 'default_flow', 'tensorboard', 'wandb', 'swanlab')


@dataclass
class Command:
    """The flags and settings with which a launch was started."""

    flags: Json  # upstream's args.json, or empty if unknown
    run_record: Json  # swift_guard.json, or empty if unknown

    @classmethod
    def of(cls, folder: Path) -> 'Command':
        flags = read_json(folder / 'args.json') or {}
        run_record = read_json(folder / record.FILE_NAME) or {}
        return cls(flags, run_record)

    def setting(self, setting: Setting[Any]) -> object:
        """Return the value that the setting had, or None if that is unknown."""
        values = self.run_record.get('settings')
        return values.get(setting.name) if isinstance(values, dict) else None

    def had_patch_off(self, patch: str) -> bool:
        """Return whether the patch is known to have been off."""
        patches = self.run_record.get('patches')
        return isinstance(patches, list) and patch not in patches

    def had_patch_on(self, patch: str) -> bool:
        """Return whether the patch is known to have been on. A run of a release that lacks the patch gives False."""
        patches = self.run_record.get('patches')
        return isinstance(patches, list) and patch in patches

    def has_own_callbacks(self) -> bool:
        """Return whether the launch had a callback that is not one of upstream's."""
        callbacks = self.flags.get('callbacks')
        return isinstance(callbacks, list) and any(name not in _UPSTREAM_CALLBACKS for name in callbacks)

    def resumed_folder(self) -> Path | None:
        """Return the folder whose checkpoint the launch was told to resume, as the launch named it."""
        if self.flags.get('finetune') is not False:
            return None
        for flag in resume.CHECKPOINT_FLAGS:
            value = self.flags.get(flag)
            if isinstance(value, list) and value:
                value = value[0]
            if isinstance(value, str) and value:
                return Path(value).parent
        return None
