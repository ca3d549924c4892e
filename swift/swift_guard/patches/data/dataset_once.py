import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from swift_guard.cluster import progress
from swift_guard.cluster.barrier import Meeting, meet, world_size
from swift_guard.cluster.children import children_die_with_parent
from swift_guard.data.sharing.preparation import following, prepare_once
from swift_guard.data.sources import Sources, is_writable
from swift_guard.device.accelerator import local_rank
from swift_guard.patching import Patch
from swift_guard.patching.temporary import Overlay, swapped

PATCH = Patch(
    'dataset-once',
    fault="Every rank takes the dataset cache's locks, which fails with `FileExistsError` on some shared file systems. "
    'When the preparing rank dies the others wait for days, and nodes with different data train on.',
    report='https://github.com/modelscope/ms-swift/issues/8234',
    retire_when='ms-swift prepares datasets on one rank and hands them over.',
)


@PATCH.wraps('swift.pipelines.train.sft:SwiftSft._prepare_dataset')
def prepare_on_leaders(original: Callable[..., Any], self: Any) -> Any:
    import torch.distributed as dist
    from swift.ray_utils import RayHelper

    if world_size() == 1 or RayHelper.ray_inited():
        return original(self)
    with meet('datasets') as meeting, children_die_with_parent():
        sources = Sources.of(self.args)
        datasets, unfinished = prepare_once(meeting, sources, self.args.streaming, lambda: _prepare(original, self))
        if unfinished:
            datasets = _finish(self, datasets, meeting)
        meeting.barrier()
    dist.barrier()
    return datasets


def _prepare(original: Callable[..., Any], pipeline: Any) -> tuple[list[Any], bool]:
    """Upstream's preparation up to its last stage, which holds collectives. Also, whether that stage is due."""
    import filelock
    from swift.dataset.preprocessor import core
    from swift.utils import disable_safe_ddp_context_use_barrier, torch_utils

    reached = []
    with ExitStack() as stack:
        stack.enter_context(disable_safe_ddp_context_use_barrier())
        if not is_writable(torch_utils.get_cache_dir()):  # upstream locks there in place of its barriers
            no_folder = Overlay(os, makedirs=lambda *_, **__: None)
            stack.enter_context(swapped(torch_utils, FileLock=nullcontext, os=no_folder))
        stack.enter_context(
            swapped(
                pipeline, _post_process_datasets=lambda datasets: datasets, _show_dataset=lambda *_: reached.append(1)
            )
        )
        if following.get():
            stack.enter_context(swapped(filelock.FileLock, __enter__=lambda lock: lock, __exit__=lambda *_: None))
        else:
            # Otherwise only rank 0 would honour --load_from_cache_file false.
            stack.enter_context(swapped(core, is_master=lambda: True))
        return original(pipeline), bool(reached)


def _finish(pipeline: Any, datasets: list[Any], meeting: Meeting) -> list[Any]:
    from swift.dataset import packing

    dist = packing.dist
    display = progress.Display(meeting.store, [0]) if local_rank() == 0 else None

    def broadcast_when_packed(*args: Any, **kwargs: Any) -> None:
        meeting.barrier(display)
        dist.broadcast_object_list(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(swapped(packing, dist=Overlay(dist, broadcast_object_list=broadcast_when_packed)))
        if meeting.rank == 0:
            stack.enter_context(progress.publishing(meeting.store, 'packing'))
        datasets = pipeline._post_process_datasets(datasets)
    pipeline._show_dataset(*datasets)
    return datasets


@PATCH.wraps('swift.dataset.loader:DatasetLoader._load_repo_dataset')
def allow_a_lost_rename(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Upstream renames a folder's dataset_infos.json, and the leader of another node may get there first."""
    try:
        return original(*args, **kwargs)
    except FileNotFoundError as error:
        if not str(error.filename).endswith('dataset_infos.json'):
            raise
    return original(*args, **kwargs)
