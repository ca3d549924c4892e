"""Pass prepared datasets from a leader to its followers.

A dataset that is backed by Arrow files pickles as the paths of those files and the order of its rows. So the rows do
not travel through the store, and unpickling maps the leader's files read-only.
"""

import contextlib
import os
import pickle
import time
import zlib
from typing import NamedTuple

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster.waiting import Deadline
from swift_guard.upstream import Dataset

_RETRY_SECONDS = 0.5  # the pause between two attempts to open the leader's files


class PreparedDatasets(NamedTuple):
    """The datasets as they are before upstream's `_post_process_datasets`, which every rank runs itself."""

    datasets: list[Dataset]  # [train, validation]; either may be None
    needs_post_processing: bool  # whether every rank must still run the last stage


def arrow_files(datasets: list[Dataset]) -> list[str]:
    """Return the paths of the Arrow files behind these datasets."""
    paths = []
    for dataset in datasets:
        for cache_file in getattr(dataset, 'cache_files', ()):
            paths.append(cache_file['filename'])
    return paths


def serialise(prepared: PreparedDatasets) -> bytes:
    """Serialise the prepared datasets, so that a leader can pass them to its followers through the rendezvous store."""
    import dill  # unlike pickle, dill accepts a lambda, which the dataset of a custom loader may hold

    # The paths are stored separately, because a follower needs them when it cannot unpickle the datasets yet.
    paths = arrow_files(prepared.datasets)
    pickled_datasets = dill.dumps(tuple(prepared))
    return zlib.compress(pickle.dumps((paths, pickled_datasets)), level=zlib.Z_BEST_SPEED)


def deserialise(payload: bytes, leader: int) -> PreparedDatasets:
    """Open the leader's datasets. Retry for a while, because a network file system may show new files late."""
    import dill
    from pyarrow import ArrowInvalid

    paths, pickled_datasets = pickle.loads(zlib.decompress(payload))
    wait_seconds = settings.FILE_WAIT.get()
    deadline = Deadline(wait_seconds)
    while True:
        try:
            return PreparedDatasets(*dill.loads(pickled_datasets))
        except (OSError, ArrowInvalid) as error:  # a file is not visible yet, or only a part of it is
            if deadline.passed():
                raise SwiftGuardError(
                    f'A dataset file that rank {leader} prepared is still not readable here after {wait_seconds:g} s: '
                    f'{error}. Check that this node can see the file. If the file system is slow, raise '
                    'SWIFT_GUARD_FILE_WAIT.'
                ) from error
        _refresh_folders(paths)
        time.sleep(_RETRY_SECONDS)


def _refresh_folders(paths: list[str]) -> None:
    """List the folders of these files. An NFS client remembers that a name was missing, and a listing clears that."""
    for folder in {os.path.dirname(path) for path in paths}:
        with contextlib.suppress(OSError):
            os.listdir(folder)
