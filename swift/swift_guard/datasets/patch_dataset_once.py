"""dataset-once: prepare the datasets on rank 0, while the other ranks wait at a barrier.

Upstream: every rank runs `SwiftSft._prepare_dataset`. `safe_ddp_context` orders the ranks with `dist.barrier()`: rank 0
goes first, then the first rank of each other node, then all remaining ranks together. Each of them takes the file locks
of the `datasets` cache, even if it only reads what rank 0 has built.

Problem: filelock 3.20.4 to 3.29.4 deletes a lock file on release, so ranks that go together race to create it again.
Some shared file systems answer the loser with `FileExistsError` on `..._builder.lock`, and the job dies. If rank 0
fails, the other ranks see only a closed connection. If its node goes down, they wait for `--ddp_timeout`, which is
208 days by default. Nothing notices when nodes hold different copies of the data.

Fix: only a *leader* runs upstream's preparation. The leaders are rank 0, and the first rank of each node that cannot
see rank 0's cache. Every other rank is a *follower*: it waits, receives the names of its leader's files and opens them
read-only, with no lock. The ranks wait on torch's rendezvous store and exchange heartbeats, so slow work never times
out, and a failure stops every rank with its cause. `sharing/preparation.py` has the steps.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

from swift_guard import settings
from swift_guard.cluster import progress
from swift_guard.cluster.barrier import Barrier, has_peers, open_barrier
from swift_guard.cluster.children import children_die_with_parent
from swift_guard.datasets.sharing.handover import PreparedDatasets
from swift_guard.datasets.sharing.preparation import follower_is_opening_stream, prepare_once
from swift_guard.datasets.sources import DataSources, is_writable
from swift_guard.device import local_rank
from swift_guard.patching import Overlay, Patch, imported, one_of, swapped
from swift_guard.upstream import PIPELINE, Dataset, Original, Pipeline, T, dist, swift

# The class has moved between releases of ms-swift.
_RAY_HELPER = one_of('swift.ray_utils:RayHelper', 'swift.ray:RayHelper')

PATCH = Patch(
    group='core',
    fault="Every rank takes the dataset cache's locks, which fails with `FileExistsError` on some shared file systems. "
    'If the preparing rank dies, the other ranks can wait for days. If nodes hold different data, nothing notices.',
    report='https://github.com/modelscope/ms-swift/issues/8234',
    retire_when='ms-swift prepares the datasets on one rank and passes them to the other ranks.',
    contract={
        '_prepare_dataset': "Only one rank per cache runs a plugin's preprocessor. The other ranks open its result.",
        '_post_process_datasets': 'The function runs on every rank, after the ranks have shared the datasets.',
    },
    stops_job='A rank fails or stops responding during dataset preparation, or the nodes hold different data.',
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
    """Return [train, validation] on every rank. Only the leaders, one rank per cache, load and preprocess them."""
    # A single process has no race to avoid. Under Ray, upstream's `RayHelper` decides which workers run this function.
    if not has_peers() or imported(_RAY_HELPER).ray_inited():
        return original(self)

    # If any rank raises or dies inside this block, every rank leaves the block with that rank's error.
    with open_barrier('datasets') as barrier, children_die_with_parent():
        prepared = prepare_once(
            barrier,
            DataSources.from_args(self.args),
            streaming=self.args.streaming,
            prepare=partial(_prepare_without_collectives, original, self),
        )
        datasets = prepared.datasets
        if prepared.needs_post_processing:
            datasets = _post_process_on_every_rank(self, datasets, barrier)
        barrier.wait_for_all()

    # All ranks are known to be here, so this collective cannot time out on a slow rank.
    dist.barrier()
    return datasets


def _prepare_without_collectives(original: Original[list[Dataset]], pipeline: Pipeline) -> PreparedDatasets:
    """Run upstream's dataset preparation on this rank alone, and skip its last stage.

    The other ranks are not in upstream's code, so a collective would hang. Upstream's barriers are therefore turned
    off. Its last stage, `_post_process_datasets` and `_show_dataset`, is skipped because packing broadcasts there.
    """
    reached_last_stage = False

    def note_last_stage(*_datasets: Dataset) -> None:
        nonlocal reached_last_stage
        reached_last_stage = True

    with (
        _without_upstream_barriers(),
        swapped(pipeline, _post_process_datasets=lambda datasets: datasets, _show_dataset=note_last_stage),
        ExitStack() as role,
    ):
        if follower_is_opening_stream.get():
            role.enter_context(_without_file_locks())
        else:
            role.enter_context(_as_master_rank())
        datasets = original(pipeline)

    # For GRPO and GKD, upstream returns before the last stage.
    return PreparedDatasets(datasets, needs_post_processing=reached_last_stage)


@contextmanager
def _without_upstream_barriers() -> Iterator[None]:
    """Make upstream's `safe_ddp_context` wait for no other rank."""
    with swift.utils.disable_safe_ddp_context_use_barrier():
        if is_writable(swift.utils.torch_utils.get_cache_dir()):
            yield
            return

        # Without its barriers, upstream creates a lock in ModelScope's cache. That would fail a job that has a
        # read-only ModelScope cache and does not otherwise need it.
        os_without_makedirs = Overlay(os, makedirs=lambda *_, **__: None)
        with swapped(swift.utils.torch_utils, FileLock=nullcontext, os=os_without_makedirs):
            yield


def _without_file_locks() -> AbstractContextManager[None]:
    """Make `with FileLock(...)` do nothing. A follower only reads, so it must not join the race for lock files."""
    import filelock

    return swapped(filelock.FileLock, __enter__=lambda lock: lock, __exit__=lambda *_: None)


def _as_master_rank() -> AbstractContextManager[None]:
    """Make every leader honour `--load_from_cache_file false`. Upstream's preprocessors do so on rank 0 only."""
    return swapped(swift.dataset.preprocessor.core, is_master=lambda: True)


def _post_process_on_every_rank(pipeline: Pipeline, datasets: list[Dataset], barrier: Barrier) -> list[Dataset]:
    """Run the last stage of upstream's preparation, which `_prepare_without_collectives` has skipped.

    With `--packing true`, rank 0 computes the packs and broadcasts them. Packing can take long, so the other ranks wait
    for it at our barrier, which has no timeout and reports failures, and only then enter the broadcast.
    """
    from swift.dataset import packing

    packing_dist = packing.dist
    show_progress = progress.Display(barrier.store, [0]) if local_rank() == 0 else None

    def broadcast_after_barrier(*args: object, **kwargs: object) -> None:
        barrier.wait_for_all(show_progress)
        packing_dist.broadcast_object_list(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(swapped(packing, dist=Overlay(packing_dist, broadcast_object_list=broadcast_after_barrier)))
        if barrier.rank == 0:
            stack.enter_context(progress.publishing(barrier.store, 'packing'))
        datasets = pipeline._post_process_datasets(datasets)
    pipeline._show_dataset(*datasets)
    return datasets


@PATCH.wraps('swift.dataset.loader:DatasetLoader._load_repo_dataset')
def retry_after_concurrent_rename(original: Original[T], *args: object, **kwargs: object) -> T:
    """Load a dataset folder again if another leader renamed its `dataset_infos.json` first.

    Upstream checks that this file exists and then renames it. Leaders work at the same time, and may share the folder.
    """
    try:
        return original(*args, **kwargs)
    except FileNotFoundError as error:
        if not str(error.filename).endswith('dataset_infos.json'):
            raise
    return original(*args, **kwargs)
