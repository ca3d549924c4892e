"""checkpoint-links: let `--create_checkpoint_symlink true` work after a resume, and without a best checkpoint.

Upstream: at the end of a run, `SwiftSft._handle_trainer_state` calls `os.symlink` to create the links `last` and `best`
in the run's folder.

Problem: that call fails if an earlier launch has created the link, or if the target is None. The target is None if the
job has no best checkpoint, or if this launch has saved nothing. The job ends in an error after all its training.

Fix: replace an existing link, and skip a link that has no target.
"""

import os
from pathlib import Path

from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import PIPELINE, Original, Pipeline, Trainer, swift

PATCH = Patch(
    group='crashes',
    fault='With `--create_checkpoint_symlink true`, a run ends in an error if the links `last` and `best` already '
    'exist, or if it has no checkpoint for one of them.',
    retire_when='ms-swift replaces these links, and skips a link that has no target.',
    deletes='The links `last` and `best`, to replace them.',
    swaps={'swift.pipelines.train.sft': 'os'},
)


def _create_or_replace_link(target: str | None, name: str) -> None:
    """Act like `os.symlink`, but accept an existing link and a target of None."""
    link = Path(name)
    if target is None and link.name == 'last':
        # This launch has saved nothing. Upstream's other link still shows the last checkpoint of an earlier launch.
        last_checkpoint = link.with_name('last-checkpoint')
        if last_checkpoint.exists():
            target = str(last_checkpoint.resolve())
    if target is None:
        return

    if link.is_symlink():
        link.unlink()
    link.symlink_to(target)


@PATCH.wraps(f'{PIPELINE}._handle_trainer_state')
def replace_links(original: Original[None], self: Pipeline, trainer: Trainer, is_write_rank: bool) -> None:
    with swapped(swift.pipelines.train.sft, os=Overlay(os, symlink=_create_or_replace_link)):
        original(self, trainer, is_write_rank)
