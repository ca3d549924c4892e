"""Share among the nodes the reading of files whose checksums could not be taken while they were written.

Rank 0 publishes a request in the rendezvous store, which assigns each file to a rank. On every other node, a thread of
the first rank reads the files of that node's ranks, and answers through the store.

Rank 0 never waits for an answer. After its own files, it reads the other nodes' files from the last to the first, and
skips those that have been answered. So a node that is slow, is dead, lacks swift-guard or cannot see a file only makes
the work take longer.
"""

import contextlib
import os
import re
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from swift_guard.checkpoints import checksum_reading
from swift_guard.checkpoints.checksum_reading import Checksum, Version
from swift_guard.cluster import identity
from swift_guard.cluster.link import Link, LinkDown
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.files import flush_to_disk
from swift_guard.upstream import Json, T

STORE_PURPOSE = 'checksums-v1'  # The version covers the keys below and their values.
MIN_SHARED_BYTES = 64 * 2**20  # Rank 0 reads less than this before another node would notice the request.

_POLL_SECONDS = 1.0
_POLL_SECONDS_AT_THE_END = 0.05
_LEAVE_SECONDS = 2  # How long the job's end waits for a thread or a node to stop using the store.

# Keys in the store.
_OPEN = 'open'  # Whether rank 0 may still publish a request.
_REQUEST = 'request'
_REQUEST_ID = 'request_id'  # The other nodes poll this short value, and not the request.
_ANSWERS = 'answers'  # Counts the answers. Each answer is under `answers/NUMBER`.
_HELPERS = 'helpers'  # Counts the nodes that are polling.


def ranks_of_this_node() -> range:
    first = identity.rank() - int(os.environ.get('LOCAL_RANK', 0))
    return range(first, first + int(os.environ.get('LOCAL_WORLD_SIZE', 1)))


def _assign(names: list[str]) -> dict[str, int]:
    """Assign each file to the rank that wrote it, whose node may still have it in memory. Spread the other files."""
    ranks = {}
    others = []
    for name in names:
        match = re.search(r'__(\d+)_\d+\.distcp$', name)
        if match:
            ranks[name] = int(match[1])
        else:
            others.append(name)
    for index, name in enumerate(others):
        ranks[name] = index * identity.world_size() // len(others)
    return ranks


def _try(store: Store, function: Callable[[Store], T]) -> T | None:
    """Return `function(store)`, or None if the store does not answer in time."""
    try:
        return Link.over(store).call(function)
    except LinkDown:
        return None


class Requester:
    """Rank 0's side. One request is open at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._request_id: str | None = None
        self._versions: dict[str, Version] = {}
        self._answers_taken = 0
        self._is_open = True
        _try(store, lambda store: store.set(_OPEN, True))

    def ask(self, folder: Path, versions: dict[str, Version]) -> list[str]:
        """Ask the other nodes to read their part of these files. Return the order in which rank 0 should read them."""
        if not self._is_open or sum(version.size for version in versions.values()) < MIN_SHARED_BYTES:
            return list(versions)
        ranks = _assign(list(versions))
        request_id = uuid.uuid4().hex
        files = {name: [ranks[name], version.size, version.modified_ns] for name, version in versions.items()}

        def publish(store: Store) -> str:
            store.set(_REQUEST, {'id': request_id, 'folder': str(folder.absolute()), 'files': files})
            store.set(_REQUEST_ID, request_id)
            return request_id

        self._versions = versions
        self._request_id = _try(self._store, publish)
        own = [name for name in versions if ranks[name] in ranks_of_this_node()]
        others = [name for name in versions if ranks[name] not in ranks_of_this_node()]
        return own + others[::-1]

    def new_answers(self) -> dict[str, Checksum]:
        """Return the checksums that have arrived since the previous call."""
        if not self._request_id or not self._is_open:
            return {}
        answers = _try(self._store, self._take_answers)
        if answers is None:  # The store is lost, so do not ask it again for this checkpoint.
            self._request_id = None
            return {}
        checksums = {}
        for request_id, name, value in answers:
            if request_id == self._request_id:
                checksums[name] = Checksum(value, self._versions[name])
        return checksums

    def _take_answers(self, store: Store) -> list[list[str]]:
        answers: list[list[str]] = []
        while True:
            key = f'{_ANSWERS}/{self._answers_taken + 1}'
            answer = store.get(key)
            if answer is None:
                return answers
            store.delete(key)
            self._answers_taken += 1
            answers.append(answer)

    def withdraw(self) -> None:
        """Make the other nodes stop reading."""
        if self._request_id and self._is_open:
            _try(self._store, lambda store: store.set(_REQUEST_ID, None))
        self._request_id = None

    def close(self) -> None:
        """Tell the other nodes that no request will follow. Let them notice, because the store may end with rank 0."""
        if self._is_open:
            self._is_open = False
            _try(self._store, _close_and_wait)


def _close_and_wait(store: Store) -> None:
    store.set(_OPEN, False)
    wait_until(lambda: store.count(_HELPERS) == 0, _LEAVE_SECONDS)


class Helper:
    """The side of another node's first rank."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread: threading.Thread | None = None
        self._job_is_ending = threading.Event()
        self._closed = False

    def start(self) -> None:
        """Watch for requests, unless that is already happening. With an async save, a request can come at any time."""
        if not self._thread or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._serve, name='swift-guard checksum helper', daemon=True)
            self._thread.start()

    def wait(self, seconds: float, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Keep this node available until rank 0 needs it no more, or until `interrupted` returns true."""
        self._job_is_ending.set()
        thread = self._thread
        if thread:
            wait_until(lambda: not thread.is_alive() or interrupted(), seconds, _POLL_SECONDS_AT_THE_END)

    def close(self) -> None:
        """End the thread. If Python exits while a thread is inside torch's store, the process aborts."""
        self._closed = True
        self.wait(_LEAVE_SECONDS)

    def _serve(self) -> None:
        link = Link.over(self._store)
        request_id = None
        withdrawn = threading.Event()
        readers: list[threading.Thread] = []
        # If the store does not answer, the thread ends, and the next save starts it again.
        with contextlib.suppress(LinkDown):
            link.call(lambda store: store.add(_HELPERS, 1))
            while not self._closed and link.call(lambda store: store.get(_OPEN)):
                newest_id = link.call(lambda store: store.get(_REQUEST_ID))
                if newest_id != request_id:
                    withdrawn.set()
                    # Readers that a slow disk holds up must end first, or they would pile up.
                    if newest_id and not any(reader.is_alive() for reader in readers):
                        request = link.call(lambda store: store.get(_REQUEST))
                        request_id = request['id']
                        withdrawn = threading.Event()
                        readers = self._start_reading(request, withdrawn)
                if self._job_is_ending.wait(_POLL_SECONDS):
                    time.sleep(_POLL_SECONDS_AT_THE_END)
            link.call(lambda store: store.add(_HELPERS, -1))
        withdrawn.set()

    def _start_reading(self, request: Json, withdrawn: threading.Event) -> list[threading.Thread]:
        files = request['files']

        def read_and_answer(name: str) -> None:
            path = Path(request['folder'], name)
            _, size, modified_ns = files[name]
            if withdrawn.is_set():
                return
            checksum = checksum_reading.read_unless_changing(path, withdrawn.is_set)
            # Without a shared file system, this node may have another file of that name. Inodes can differ between
            # the nodes even for a shared file, so they are not compared.
            if not checksum or checksum.version.size != size or checksum.version.modified_ns != modified_ns:
                return
            with contextlib.suppress(OSError):
                flush_to_disk(path)  # Only this node can flush what it has written.
            answer = [request['id'], name, checksum.value]
            if not withdrawn.is_set():
                _try(self._store, lambda store: store.set(f'{_ANSWERS}/{store.add(_ANSWERS, 1)}', answer))

        own = [name for name, (rank, _, _) in files.items() if rank in ranks_of_this_node()]
        return checksum_reading.in_threads(read_and_answer, own)
