import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_guard.patching import Patch
from swift_guard.patching.temporary import Overlay, swapped

PATCH = Patch(
    'checkpoint-links',
    fault='With `--create_checkpoint_symlink true`, a run ends in an error if the links `last` and `best` exist, or if '
    'it has no checkpoint for one of them.',
    retire_when='ms-swift replaces these links, and skips one that it has no target for.',
)


def _link(target: str | None, name: str) -> None:
    link, newest = Path(name), Path(name).with_name('last-checkpoint')
    if target is None and link.name == 'last' and newest.exists():  # this start has saved nothing
        target = str(newest.resolve())
    if target is not None:
        if link.is_symlink():
            link.unlink()
        link.symlink_to(target)


@PATCH.wraps('swift.pipelines.train.sft:SwiftSft._handle_trainer_state')
def replace_the_links(original: Callable[..., None], self: Any, trainer: Any, is_write_rank: bool) -> None:
    from swift.pipelines.train import sft

    with swapped(sft, os=Overlay(os, symlink=_link)):
        original(self, trainer, is_write_rank)
