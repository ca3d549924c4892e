"""Read what is on disk about a job: folders with weights, and the log. Only JSON and headers are read, on demand."""

import os
import re
from functools import cached_property
from pathlib import Path

from swift_guard.audit.unknown import Unknown
from swift_guard.files import read_json
from swift_guard.run import completion, safetensors_headers, step_log
from swift_guard.run.safetensors_headers import ADAPTER_FILE, MODEL_FILE, TensorHeader
from swift_guard.run.step_log import LoggedStep
from swift_guard.upstream import Json

_CHECKPOINT_NAME = re.compile(rf'{completion.FOLDER_PREFIX}(\d{{1,12}})(-merged)?')


def is_checkpoint_name(name: str) -> bool:
    """Return whether a run gives this name to a checkpoint or to its merged copy."""
    return _CHECKPOINT_NAME.fullmatch(name) is not None


class SavedFolder:
    """A base model, a checkpoint, an adapter or an export. A missing or damaged JSON file reads as empty."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def flags(self) -> Json:
        """The flags of the job that saved the folder."""
        return read_json(self.path / 'args.json') or {}

    @cached_property
    def config(self) -> Json:
        return read_json(self.path / 'config.json') or {}

    @cached_property
    def adapter_config(self) -> Json:
        return read_json(self.path / 'adapter_config.json') or {}

    @property
    def step(self) -> int | None:
        """The step in the folder's name, if it has one."""
        match = _CHECKPOINT_NAME.fullmatch(self.path.name)
        return int(match[1]) if match else None

    def has(self, file_name: str) -> bool:
        return (self.path / file_name).exists()

    @cached_property
    def is_model(self) -> bool:
        """Whether the folder holds a complete model as safetensors."""
        return self.has(MODEL_FILE) or self.has(f'{MODEL_FILE}.index.json')

    @cached_property
    def is_adapter(self) -> bool:
        """Whether the folder holds an adapter as safetensors."""
        return self.has(ADAPTER_FILE)

    @cached_property
    def tensor_names(self) -> set[str]:
        """The names of the saved tensors. For a sharded model, this is faster than `tensors`."""
        try:
            return safetensors_headers.read_names(self.path, self._file_name)
        except safetensors_headers.Unreadable as error:
            raise Unknown(str(error)) from None

    @cached_property
    def tensors(self) -> dict[str, TensorHeader]:
        """The dtype and the shape of each saved tensor."""
        try:
            return safetensors_headers.read_headers(self.path, self._file_name)
        except safetensors_headers.Unreadable as error:
            raise Unknown(str(error)) from None

    @property
    def _file_name(self) -> str:
        return ADAPTER_FILE if self.is_adapter else MODEL_FILE


class Outputs:
    """What a run has written. `folder` is None for a job that has not trained yet, and everything is then empty."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    @property
    def exist(self) -> bool:
        """Whether the folder has a log or a save. Without either, the job may have ended before its first step."""
        if self.folder is None:
            return False
        return os.path.exists(self.folder / step_log.FILE_NAME) or bool(self.saves)

    @cached_property
    def saves(self) -> list[SavedFolder]:
        """The checkpoints and their merged copies, newest first. A lone checkpoint or an export is its own save."""
        if self.folder is None:
            return []
        saves = [SavedFolder(path) for path in self.folder.iterdir() if is_checkpoint_name(path.name)]
        if saves:
            return sorted(saves, key=lambda save: (save.step, save.path.name), reverse=True)
        itself = SavedFolder(self.folder)
        if itself.is_model or itself.is_adapter or itself.has(completion.TRACKER):
            return [itself]
        return []

    @cached_property
    def model(self) -> SavedFolder | None:
        """The newest complete model in safetensors. For a LoRA run, that is a merged copy."""
        return next((save for save in self.saves if save.is_model), None)

    @cached_property
    def adapter(self) -> SavedFolder | None:
        """The newest adapter in safetensors."""
        return next((save for save in self.saves if save.is_adapter), None)

    @cached_property
    def has_short_log(self) -> bool:
        """Whether `last_steps` holds all of the log."""
        if self.folder is None or not self.last_steps:
            return False
        return (self.folder / step_log.FILE_NAME).stat().st_size <= step_log.SAMPLE_BYTES

    @cached_property
    def first_steps(self) -> list[LoggedStep]:
        """The log's first lines. Each launch appends to the log, so these may be from an earlier launch."""
        return step_log.first_steps(self.folder) if self.folder else []

    @cached_property
    def last_steps(self) -> list[LoggedStep]:
        """The log's last lines, oldest first."""
        return step_log.last_steps(self.folder) if self.folder else []
