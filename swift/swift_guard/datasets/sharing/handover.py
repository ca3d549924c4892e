"""Pass prepared datasets from a leader to its followers: file paths and row order, not the rows."""

import contextlib
import os
import pickle
import time
import zlib

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster.waiting import Deadline
from swift_guard.upstream import Dataset


def files_of(datasets: list[Dataset]) -> list[str]:
    return [entry['filename'] for dataset in datasets for entry in getattr(dataset, 'cache_files', ())]


def pack(datasets: list[Dataset], extra: bool) -> bytes:
    import dill  # a custom loader's dataset may hold a lambda

    return zlib.compress(pickle.dumps((files_of(datasets), dill.dumps((datasets, extra)))), 1)


def unpack(payload: bytes, leader: int) -> tuple[list[Dataset], bool]:
    """Maps the leader's files read-only, allowing for a file system on which they show up late."""
    import dill
    from pyarrow import ArrowInvalid

    files, pickled = pickle.loads(zlib.decompress(payload))
    patience = settings.FILE_WAIT.get()
    deadline = Deadline(patience)
    while True:
        try:
            return dill.loads(pickled)
        except (OSError, ArrowInvalid) as error:
            if deadline.passed():
                raise SwiftGuardError(
                    f'A dataset file of rank {leader} is still not readable here after {patience:g} s: {error}. '
                    'Check that this node has the file, or raise SWIFT_GUARD_FILE_WAIT for a slow file system.'
                ) from error
        for folder in {os.path.dirname(file) for file in files}:
            with contextlib.suppress(OSError):
                os.listdir(folder)  # makes NFS forget that a name was missing
        time.sleep(0.5)
