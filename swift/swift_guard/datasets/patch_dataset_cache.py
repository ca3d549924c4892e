import tempfile
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from swift_guard.datasets import disk_errors, locks
from swift_guard.datasets.sharing.preparation import following
from swift_guard.datasets.sources import Sources
from swift_guard.datasets.writer import Writer, responsible_for
from swift_guard.patching import Overlay, Patch, swapped
from swift_guard.upstream import PIPELINE, BaseFileLock, Original, Pipeline, T, datasets

PATCH = Patch(
    group='core',
    fault='The dataset cache needs a flock that works across nodes, keeps the debris of killed runs for ever, '
    'and reports a full or read-only disk obscurely.',
    report='https://github.com/modelscope/ms-swift/issues/8269',
    retire_when='`datasets` builds its cache without locks and cleans up after a kill.',
    contract={'FileLock': 'During dataset preparation, a lock inside the cache works without `flock`.'},
    stops_job='The cache is on a full or read-only disk.',
    deletes='Temporary files and locks that a killed job has left in the dataset cache.',
    swaps={'filelock:BaseFileLock': '__enter__ __exit__', 'datasets.arrow_dataset': 'tempfile'},
    needs={'filelock': 'FileLock', 'swift.dataset.dataset_syntax:DatasetSyntax': 'parse'},
)


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def write_safely(original: Original[T], self: Pipeline) -> T:
    if following.get():
        return original(self)
    caches = Sources.of(self.args).caches
    with disk_errors.explained(caches), ExitStack() as stack:
        for cache in caches:
            stack.enter_context(Writer(cache))
        stack.enter_context(_claiming_locks())
        stack.enter_context(_marking_temporary_files())
        return original(self)


def _claiming_locks() -> AbstractContextManager[None]:
    from filelock import FileLock

    held: dict[int, list[ExitStack]] = {}

    def enter(lock: BaseFileLock) -> BaseFileLock:
        stack, writer = ExitStack(), responsible_for(lock.lock_file)
        stack.enter_context(locks.holding(lock, writer) if writer else lock.acquire())
        held.setdefault(id(lock), []).append(stack)
        return lock

    return swapped(FileLock, __enter__=enter, __exit__=lambda lock, *_: held[id(lock)].pop().close())


def _marking_temporary_files() -> AbstractContextManager[None]:
    def marked_file(*args: Any, **kwargs: Any) -> object:
        if kwargs.get('dir') and (writer := responsible_for(kwargs['dir'])):
            kwargs['prefix'] = writer.temporary_prefix(kwargs['dir'])
        return tempfile.NamedTemporaryFile(*args, **kwargs)

    return swapped(datasets.arrow_dataset, tempfile=Overlay(tempfile, NamedTemporaryFile=marked_file))
