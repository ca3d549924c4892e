import os
from contextlib import ExitStack, nullcontext

from swift_guard import settings
from swift_guard.cluster import progress
from swift_guard.cluster.barrier import Meeting, has_peers, meet
from swift_guard.cluster.children import children_die_with_parent
from swift_guard.datasets.sharing.preparation import following, prepare_once
from swift_guard.datasets.sources import Sources, is_writable
from swift_guard.device import local_rank
from swift_guard.patching import Overlay, Patch, imported, one_of, swapped
from swift_guard.upstream import PIPELINE, Dataset, Original, Pipeline, T, dist, swift

_RAY_HELPER = one_of('swift.ray_utils:RayHelper', 'swift.ray:RayHelper')
PATCH = Patch(
    group='core',
    fault="Every rank takes the dataset cache's locks, which fails with `FileExistsError` on some shared file systems. "
    'When the preparing rank dies the others wait for days, and nodes with different data train on.',
    report='https://github.com/modelscope/ms-swift/issues/8234',
    retire_when='ms-swift prepares datasets on one rank and hands them over.',
    contract={
        '_prepare_dataset': "Only the preparing rank of each cache runs a plugin's preprocessor. The other ranks open"
        ' its result.',
        '_post_process_datasets': 'The function runs after the ranks have shared the datasets.',
    },
    stops_job='A rank fails or falls silent during dataset preparation, or the nodes hold different data.',
    tuned_by=(settings.FILE_WAIT,),
    swaps={
        PIPELINE: '_post_process_datasets _show_dataset',
        'swift.dataset.packing': 'dist',
        'swift.dataset.preprocessor.core': 'is_master',
        'swift.utils.torch_utils': 'FileLock os',
        'filelock:BaseFileLock': '__enter__ __exit__',
    },
    needs={
        _RAY_HELPER: 'ray_inited',
        'swift.utils': 'disable_safe_ddp_context_use_barrier',
        'swift.utils.torch_utils': 'get_cache_dir',
    },
)


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def prepare_on_leaders(original: Original[list[Dataset]], self: Pipeline) -> list[Dataset]:
    if not has_peers() or imported(_RAY_HELPER).ray_inited():
        return original(self)
    with meet('datasets') as meeting, children_die_with_parent():
        sources = Sources.of(self.args)
        datasets, unfinished = prepare_once(meeting, sources, self.args.streaming, lambda: _prepare(original, self))
        if unfinished:
            datasets = _finish(self, datasets, meeting)
        meeting.barrier()
    dist.barrier()
    return datasets


def _prepare(original: Original[list[Dataset]], pipeline: Pipeline) -> tuple[list[Dataset], bool]:
    """Upstream's preparation up to its last stage, which holds collectives. Also, whether that stage is due."""
    import filelock

    reached = []
    with ExitStack() as stack:
        stack.enter_context(swift.utils.disable_safe_ddp_context_use_barrier())
        if not is_writable(swift.utils.torch_utils.get_cache_dir()):  # upstream locks there in place of its barriers
            no_folder = Overlay(os, makedirs=lambda *_, **__: None)
            stack.enter_context(swapped(swift.utils.torch_utils, FileLock=nullcontext, os=no_folder))
        stack.enter_context(swapped(pipeline, _post_process_datasets=lambda datasets: datasets))
        stack.enter_context(swapped(pipeline, _show_dataset=lambda *_: reached.append(1)))
        if following.get():
            stack.enter_context(swapped(filelock.FileLock, __enter__=lambda lock: lock, __exit__=lambda *_: None))
        else:
            # Otherwise only rank 0 would honour --load_from_cache_file false.
            stack.enter_context(swapped(swift.dataset.preprocessor.core, is_master=lambda: True))
        return original(pipeline), bool(reached)


def _finish(pipeline: Pipeline, datasets: list[Dataset], meeting: Meeting) -> list[Dataset]:
    from swift.dataset import packing

    dist = packing.dist
    display = progress.Display(meeting.store, [0]) if local_rank() == 0 else None

    def broadcast_when_packed(*args: object, **kwargs: object) -> None:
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
def allow_a_lost_rename(original: Original[T], *args: object, **kwargs: object) -> T:
    """Upstream renames a folder's dataset_infos.json, and the leader of another node may get there first."""
    try:
        return original(*args, **kwargs)
    except FileNotFoundError as error:
        if not str(error.filename).endswith('dataset_infos.json'):
            raise
    return original(*args, **kwargs)
