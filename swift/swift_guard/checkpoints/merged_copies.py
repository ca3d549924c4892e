"""Find a checkpoint's merged copy, and delete the copies of checkpoints that are no longer the best."""

import shutil
from pathlib import Path

from swift_guard.common import merging
from swift_guard.files import read_json
from swift_guard.log import logger
from swift_guard.run import completion, record

_FLAGS_OF_THE_LENGTH = ('train_iters', 'num_train_epochs')


def folder_of(output_dir: str | Path, step: int) -> Path:
    """Return the folder in which upstream saves the merged copy of this step."""
    return Path(f'{completion.folder_of(output_dir, step)}{merging.SUFFIX}')


class BestCopies:
    """The merged copies that exist only because their checkpoint was the best. No other copy is ever deleted."""

    def __init__(self, output_dir: str) -> None:
        self._output_dir = Path(output_dir)
        self._steps: list[int] = []  # oldest first

    def add(self, step: int) -> None:
        """Note that the checkpoint of this step is the new best one, and gets a merged copy."""
        if step not in self._steps:
            self._steps.append(step)

    def take_over(self, step: int, patch: str) -> None:
        """Add the best checkpoint of an earlier launch, if `patch` was on then and the job has the same length now.

        If the job has been extended, that copy may be the result of the finished job, and may be in use.
        """
        checkpoint = completion.folder_of(self._output_dir, step)
        marker = completion.marker(checkpoint) or {}
        if patch not in marker.get(record.MARKER_KEY, {}).get('patches', ()):
            return
        flags_then = read_json(checkpoint / 'args.json') or {}
        flags_now = read_json(self._output_dir / 'args.json') or {}
        if all(flags_then.get(name) == flags_now.get(name) for name in _FLAGS_OF_THE_LENGTH):
            self.add(step)

    def delete_replaced(self) -> None:
        """Delete each copy for which a better one is complete. An async save may still be writing the newest one."""
        complete_steps = [step for step in self._steps if self._is_complete(step)]
        if not complete_steps:
            return
        best_step = complete_steps[-1]
        while self._steps[0] != best_step:
            replaced = folder_of(self._output_dir, self._steps.pop(0))
            if replaced.is_dir():
                logger.info(f'Deleting {replaced}: checkpoint-{best_step} is now the best checkpoint.')
                shutil.rmtree(replaced, ignore_errors=True)

    def _is_complete(self, step: int) -> bool:
        # A merged copy has no marker. It is written before its adapter's checkpoint is marked as complete.
        marker = completion.marker(completion.folder_of(self._output_dir, step)) or {}
        return bool(marker.get('complete')) and folder_of(self._output_dir, step).is_dir()
