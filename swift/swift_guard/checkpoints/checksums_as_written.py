"""Take the checksums of weight files from memory while the files are written, so that nothing is read back.

A checksum from here is remembered together with the file's version. Whenever something is uncertain, nothing is
remembered, and checksums.py reads the file instead. Any thread may call these functions.
"""

import contextlib
import io
import json
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from swift_guard.checkpoints.checksum_reading import Checksum, version_of
from swift_guard.upstream import Original, Tensors, torch

_SECOND_NS = 10**9
_LENGTH_BYTES = 8  # A safetensors file begins with its header's length. The header is padded to a multiple of this.
_THREAD_FROM_BYTES = 4 * 2**20  # Hashing a smaller block takes about as long as starting a thread.
_RESULT_ATTRIBUTE = 'swift_guard_checksum_v1'

# The real path of a checkpoint's folder -> a file's lasting name -> its checksum.
_remembered: dict[Path, dict[str, Checksum]] = {}


def _lasting_name(name: str) -> str:
    """Return a name that stays the same when the saver renames its shards, which it does once it knows their number."""
    if name == 'model.safetensors':
        return 'model-00001.safetensors'
    return re.sub(r'-of-[\d?]+(?=\.safetensors$)', '', name)


def _remember(folder: Path, name: str, value: str, hashed_bytes: int) -> None:
    """Remember the checksum of a file that has just been written, if the file has as many bytes as were hashed."""
    path = folder / name
    version = version_of(path)
    if version and version.modified_ns % _SECOND_NS == 0:
        # File systems such as Lustre keep whole seconds, so a rewrite within this second would leave the same time.
        # With an earlier time, every rewrite changes it.
        earlier_ns = version.modified_ns - 2 * _SECOND_NS
        with contextlib.suppress(OSError):
            os.utime(path, ns=(earlier_ns, earlier_ns))
        version = version_of(path)
        if version and version.modified_ns != earlier_ns:
            return
    if version and version.size == hashed_bytes:
        _remembered.setdefault(folder.resolve(), {})[_lasting_name(name)] = Checksum(value, version)


def take(folder: Path, names: Iterable[str] = ()) -> dict[str, Checksum]:
    """Forget a checkpoint's checksums, and return those for `names`. The caller must compare the files' versions."""
    remembered = _remembered.pop(folder.resolve(), {})
    return {name: remembered[_lasting_name(name)] for name in names if _lasting_name(name) in remembered}


# Safetensors files


class ShardHash:
    """The checksum of the safetensors file that these tensors will become.

    The header comes first in the file, so hashing beside the write needs the header before the file exists. It is
    therefore predicted, and compared with the file's header afterwards.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = dict(tensors)
        self._header = b''
        self._hashed_bytes = 0
        self._value: str | None = None

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Hash the tensors in another thread during the block, and keep no reference to them afterwards."""
        thread = threading.Thread(target=self._compute, name='swift-guard shard checksum', daemon=True)
        thread.start()
        try:
            yield
        finally:
            thread.join()
            self._tensors = {}

    def remember_for(self, folder: Path, name: str) -> None:
        """Remember the checksum for the file that was written, if that file has the predicted header."""
        if self._value is None:
            return
        with contextlib.suppress(OSError):
            with (folder / name).open('rb') as file:
                header = file.read(len(self._header))
            if header == self._header:
                _remember(folder, name, self._value, self._hashed_bytes)

    def _compute(self) -> None:
        import xxhash

        if sys.byteorder != 'little':  # The library swaps the bytes while it writes.
            return
        # If a tensor is invalid, the write raises the proper error. If it is only unusual, the file is read later.
        with contextlib.suppress(Exception):
            self._header, names = _predict_header(self._tensors)
            digest = xxhash.xxh3_128(self._header)
            self._hashed_bytes = len(self._header)
            for name in names:
                tensor = self._tensors[name]
                if tensor.numel():
                    # Unlike `reshape`, `view` never copies. numpy has no bfloat16, so it gets plain bytes.
                    digest.update(tensor.detach().view(-1).view(torch.uint8).numpy().data)
                    self._hashed_bytes += tensor.nbytes
            self._value = digest.hexdigest()


def _predict_header(tensors: Tensors) -> tuple[bytes, list[str]]:
    """Return the bytes that will precede the tensors in their file, and the tensors' names in the file's order."""
    from safetensors.torch import save

    # Saving empty tensors makes the library reveal its order and its names for the dtypes.
    empty = {name: torch.empty(0, dtype=tensor.dtype, device='cpu') for name, tensor in tensors.items()}
    entries = json.loads(save(empty)[_LENGTH_BYTES:])
    offset = 0
    for name, entry in entries.items():
        tensor = tensors[name]
        entry['shape'] = list(tensor.shape)
        entry['data_offsets'] = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(',', ':'), ensure_ascii=False).encode()
    text += b' ' * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, 'little') + text, list(entries)


# Megatron's .distcp files


class _FileHash:
    """The checksum of everything that has been written to one open file."""

    def __init__(self) -> None:
        import xxhash

        self.digest = xxhash.xxh3_128()
        self.hashed_bytes = 0
        self.last_result: object = None


class _HashingStream:
    """An open file that also hashes what is written to it."""

    def __init__(self, stream: io.BufferedWriter, file_hash: _FileHash) -> None:
        self._stream = stream
        self._hash = file_hash

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, data: Any) -> int:
        num_bytes = memoryview(data).nbytes
        self._hash.hashed_bytes += num_bytes
        if num_bytes < _THREAD_FROM_BYTES:
            self._hash.digest.update(data)
            return self._stream.write(data)

        thread = threading.Thread(target=self._hash.digest.update, args=(data,), daemon=True)
        thread.start()
        try:
            return self._stream.write(data)
        finally:
            thread.join()  # The caller may free the data when this returns.


_hashes_of_open_files: weakref.WeakKeyDictionary[io.BufferedWriter, _FileHash] = weakref.WeakKeyDictionary()


def write_item(original: Original[Any], *args: object, **kwargs: object) -> Any:
    """Call torch's `_write_item`, which appends one tensor or object to a file, and hash what it writes.

    Megatron writes in child processes, and gathers the results of all these calls on rank 0. The checksum travels with
    the file's last result, so it needs no communication of its own. torch saves no part of a result that is changed.
    """
    # The stream's position among the arguments depends on torch's release.
    stream = next((arg for arg in args if isinstance(arg, io.BufferedWriter)), None)
    if stream is None:  # Megatron writes to object storage.
        return original(*args, **kwargs)

    if stream not in _hashes_of_open_files:
        _hashes_of_open_files[stream] = _FileHash()
    file_hash = _hashes_of_open_files[stream]
    hashing_args = [_HashingStream(stream, file_hash) if arg is stream else arg for arg in args]
    result = original(*hashing_args, **kwargs)

    if file_hash.last_result is not None:
        del vars(file_hash.last_result)[_RESULT_ATTRIBUTE]
    if hasattr(result, '__dict__'):
        # These are plain values, so that a rank without swift-guard can unpickle them.
        name = os.path.basename(stream.name)
        vars(result)[_RESULT_ATTRIBUTE] = (name, file_hash.digest.hexdigest(), file_hash.hashed_bytes)
        file_hash.last_result = result
    return result


def remember_from_results(iteration_folder: Path, results_by_rank: Iterable[Iterable[object]]) -> None:
    """On rank 0, remember the checksums that `write_item` has sent for the files in a checkpoint's `iter_*` folder."""
    for results in results_by_rank:
        for result in results:
            if hasattr(result, _RESULT_ATTRIBUTE):
                name, value, hashed_bytes = getattr(result, _RESULT_ATTRIBUTE)
                _remember(iteration_folder.parent, f'{iteration_folder.name}/{name}', value, hashed_bytes)
