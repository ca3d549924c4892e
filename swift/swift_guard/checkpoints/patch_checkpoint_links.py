import os
from pathlib import Path

from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import PIPELINE, Original, Pipeline, Trainer, swift

PATCH = Patch(
    group='crashes',
    fault='With `--create_checkpoint_symlink true`, a run ends in an error if the links `last` and `best` exist, or if '
    'it has no checkpoint for one of them.',
    retire_when='ms-swift replaces these links, and skips one that it has no target for.',
    deletes='The links `last` and `best`, to replace them.',
    swaps={'swift.pipelines.train.sft': 'os'},
)


def _link(target: str | None, name: str) -> None:
    link, newest = Path(name), Path(name).with_name('last-checkpoint')
    if target is None and link.name == 'last' and newest.exists():  # this start has saved nothing
        target = str(newest.resolve())
    if target is not None:
        if link.is_symlink():
            link.unlink()
        link.symlink_to(target)


@PATCH.wraps(f'{PIPELINE}._handle_trainer_state')
def replace_the_links(original: Original[None], self: Pipeline, trainer: Trainer, is_write_rank: bool) -> None:
    with swapped(swift.pipelines.train.sft, os=Overlay(os, symlink=_link)):
        original(self, trainer, is_write_rank)
