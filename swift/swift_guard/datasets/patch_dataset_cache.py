"""dataset-cache: write the dataset cache safely on any file system, and clean up after killed jobs.

Upstream: `SwiftSft._prepare_dataset` builds its cache through the `datasets` library. That library guards a build with
`filelock.FileLock`, which relies on `flock`, and writes to temporary files that it renames when they are complete.

Problem: on a file system without `flock`, the job fails with "No locks available". Where `flock` works only within
each node, two jobs build the same folder at the same time. The temporary files of a killed job are never deleted. A
full or read-only disk gives an error that does not say which variable moves the cache.

Fix: while a rank prepares data, it is registered as a writer of each cache (`writer.py`). Locks inside a cache are
backed by claim files, which need no `flock` (`locks.py`). Temporary files are named after their writer, so the next job
can delete those of a dead one. Disk errors are reported with the folder, the cause and the remedy (`disk_errors.py`).

`dataset-once` keeps the ranks of one job from writing to the same cache. This patch protects the rank that does write.
"""

import tempfile
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from swift_guard.datasets import disk_errors, locks
from swift_guard.datasets.sharing.preparation import follower_is_opening_stream
from swift_guard.datasets.sources import DataSources
from swift_guard.datasets.writer import CacheWriter, writer_for
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import PIPELINE, BaseFileLock, Original, Pipeline, T, datasets

PATCH = Patch(
    group='core',
    fault='The dataset cache needs a `flock` that works across nodes. The temporary files of killed jobs are never '
    'deleted, and the error for a full or read-only disk does not say what to do.',
    report='https://github.com/modelscope/ms-swift/issues/8269',
    retire_when='The `datasets` library builds its cache without locks, and cleans up after a killed job.',
    contract={'FileLock': 'During dataset preparation, a lock inside the cache works without `flock`.'},
    stops_job='The dataset cache is on a full or read-only disk.',
    deletes='Temporary files and locks that a killed job has left in the dataset cache.',
    swaps={'filelock:BaseFileLock': '__enter__ __exit__', 'datasets.arrow_dataset': 'tempfile'},
    needs={'filelock': 'FileLock', 'swift.dataset.dataset_syntax:DatasetSyntax': 'parse'},
)


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def prepare_as_cache_writer(original: Original[T], self: Pipeline) -> T:
    """Run upstream's preparation with this process registered as a writer of the job's caches."""
    if follower_is_opening_stream.get():  # a follower writes nothing
        return original(self)

    caches = DataSources.from_args(self.args).caches
    with disk_errors.explain_write_errors(caches), ExitStack() as stack:
        for cache in caches:
            stack.enter_context(CacheWriter(cache))
        stack.enter_context(_locks_backed_by_claims())
        stack.enter_context(_temporary_files_named_after_writer())
        return original(self)


def _locks_backed_by_claims() -> AbstractContextManager[None]:
    """Make `with FileLock(...)` go through `locks.hold` for a lock inside a cache. Other locks work as before."""
    from filelock import FileLock

    # For each lock object, what to release when its `with` blocks end. A FileLock is re-entrant, so there may be many.
    releases: dict[int, list[ExitStack]] = {}

    def enter_lock(lock: BaseFileLock) -> BaseFileLock:
        release = ExitStack()
        writer = writer_for(lock.lock_file)
        if writer:
            release.enter_context(locks.hold(lock, writer))
        else:
            release.enter_context(lock.acquire())
        releases.setdefault(id(lock), []).append(release)
        return lock

    def exit_lock(lock: BaseFileLock, *_exception: object) -> None:
        releases[id(lock)].pop().close()

    return swapped(FileLock, __enter__=enter_lock, __exit__=exit_lock)


def _temporary_files_named_after_writer() -> AbstractContextManager[None]:
    """Make `datasets` put the writer's token into the name of each temporary file that it creates inside a cache."""

    def named_temporary_file(*args: Any, **kwargs: Any) -> object:
        folder = kwargs.get('dir')
        if folder:
            writer = writer_for(folder)
            if writer:
                kwargs['prefix'] = writer.temporary_prefix(folder)
        return tempfile.NamedTemporaryFile(*args, **kwargs)

    return swapped(datasets.arrow_dataset, tempfile=Overlay(tempfile, NamedTemporaryFile=named_temporary_file))
