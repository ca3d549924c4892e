"""The cache of parsed rows and of tokens, which `swift-guard cache` lists.

An entry's key is a digest of everything that went into the entry, so an entry never has to change. Each entry has two
files: KEY.arrow with the rows, and KEY.json, which describes them and is written last.
"""

import contextlib
import itertools
import math
import os
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import swift_guard
from swift_guard.datasets import writer
from swift_guard.datasets.findings import DatasetProblems
from swift_guard.datasets.sources import is_writable
from swift_guard.files import drafting, read_json, write_json
from swift_guard.patching.versions import installed_version
from swift_guard.upstream import Dataset, Json, Table, datasets, pa

FORMAT_VERSION = 1

# The two kinds of entry.
ROWS = 'rows'
TOKENS = 'tokens'

# A new release of any of these libraries may give other rows or tokens.
_LIBRARIES = ('ms-swift', 'datasets', 'pyarrow', 'transformers', 'tokenizers')
_READ_BLOCK_BYTES = 1 << 20
# What reading a missing, incomplete or damaged entry can raise.
_UNREADABLE_ENTRY = (OSError, ValueError, KeyError, TypeError)


class _Unset(int):
    """The value of `--load_from_cache_file` when the user did not give the flag.

    The value equals 0, so upstream takes it for false and rebuilds its own caches, which can be stale. Our cache is
    keyed by content, so `may_reuse` takes it for true.
    """


UNSET = _Unset(0)


def may_reuse(load_from_cache_file: object) -> bool:
    """Tell whether this value of `--load_from_cache_file` allows reusing the entries of swift-guard's own cache."""
    return isinstance(load_from_cache_file, _Unset) or bool(load_from_cache_file)


def folder() -> Path:
    """Return the folder of the entries: in ModelScope's cache if that is writable, and otherwise in Hugging Face's."""
    from modelscope.hub.utils.utils import get_cache_dir

    subfolder = Path('swift_guard', f'v{FORMAT_VERSION}')
    if is_writable(get_cache_dir()):
        return Path(get_cache_dir(), 'datasets', subfolder).absolute()
    # A job on dataset folders or on Hugging Face's hub may have only this cache.
    return Path(datasets.config.HF_DATASETS_CACHE, subfolder).absolute()


def digest(blocks: Iterable[bytes]) -> str:
    """Return a fast, non-cryptographic digest of these bytes."""
    import xxhash

    hasher = xxhash.xxh3_128()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


def file_digest(path: Path) -> str:
    """Return the digest of a file's content."""
    with path.open('rb') as file:
        return digest(iter(lambda: file.read(_READ_BLOCK_BYTES), b''))


@cache
def code_digest() -> str:
    """Return a digest of the code that reads and tokenises rows, which can change without a new version number."""
    package = Path(swift_guard.__file__).parent
    files = sorted((package / 'datasets').rglob('*.py'))
    return digest(path.read_bytes() for path in files)


def _software() -> list[object]:
    """Return the part of an entry's key that identifies the software that made it."""
    # This patch changes tokens, and it may be off by choice or because of the installed ms-swift.
    uses_message_fields = 'message-fields' in swift_guard.active_patches()
    library_versions = [installed_version(library) for library in _LIBRARIES]
    return [swift_guard.__version__, code_digest(), uses_message_fields, *library_versions]


class Entry:
    """One entry of the cache, which may not exist yet.

    `source` names the data in `swift-guard cache`. `inputs` are all other values that the rows depend on.
    """

    def __init__(self, kind: str, source: str, *inputs: object) -> None:
        self._kind = kind
        self._source = source
        self.folder = folder()
        self._key = digest([ascii((_software(), kind, source, inputs)).encode()])
        self._arrow_path = self.folder / f'{self._key}.arrow'
        self._description_path = self.folder / f'{self._key}.json'
        self._rows_written = 0

    def stored_problems(self) -> DatasetProblems | None:
        """Return the dropped rows and warnings that were stored with the entry, or None if the entry is unusable."""
        with contextlib.suppress(*_UNREADABLE_ENTRY):
            description = read_json(self._description_path, math.inf) or {}
            if description['bytes'] == self._arrow_path.stat().st_size:
                return DatasetProblems.from_json(description)
        return None

    @contextlib.contextmanager
    def writing(self, problems: DatasetProblems) -> Iterator[None]:
        """Move the entry's files into the cache if the `with` block succeeds. The block must call `write`.

        No lock is needed, because two jobs that write the same entry publish the same bytes.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        prefix = writer.temporary_prefix(str(self.folder))
        self._temporary_path = self.folder / f'{prefix}{uuid.uuid4().hex}'
        with drafting(self._arrow_path, self._temporary_path):
            yield
            size = self._temporary_path.stat().st_size
            # Do not replace an identical file. Another job may have it mapped, and on NFS that job would lose it.
            if self._arrow_path.is_file() and file_digest(self._arrow_path) == file_digest(self._temporary_path):
                self._temporary_path.unlink()

        description = {
            'format_version': FORMAT_VERSION,
            'kind': self._kind,
            'source': self._source,
            'rows': self._rows_written,
            'bytes': size,
            **problems.as_json(),
        }
        write_json(self._description_path, description)

    def write(self, tables: Iterator[Table]) -> None:
        """Write the entry's rows. There must be at least one table, and all must have the same schema."""
        with self._temporary_path.open('wb') as file:
            first_table = next(tables)
            with pa.ipc.new_stream(file, first_table.schema) as stream:
                for table in itertools.chain([first_table], tables):
                    stream.write_table(table)
                    self._rows_written += len(table)
            file.flush()
            os.fsync(file.fileno())

    def open(self) -> Dataset:
        """Return the entry's rows as a memory-mapped dataset."""
        from datasets import Dataset
        from datasets.table import MemoryMappedTable

        with contextlib.suppress(OSError):
            self._description_path.touch()  # `swift-guard cache` shows this time as the last use
        return Dataset(MemoryMappedTable.from_file(str(self._arrow_path)), fingerprint=self._key)


def entries() -> list[Json]:
    """Describe each entry of the cache, the least recently used one first."""
    listing = []
    for path in folder().glob('*.json'):
        with contextlib.suppress(*_UNREADABLE_ENTRY):
            description = read_json(path, math.inf) or {}
            entry = {key: description[key] for key in ('kind', 'source', 'rows', 'bytes')}
            entry['used'] = path.stat().st_mtime
            listing.append(entry)
    return sorted(listing, key=lambda entry: entry['used'])


def clear() -> int:
    """Delete every entry, and return the number of bytes that were freed."""
    freed = 0
    for path in folder().glob('*'):
        with contextlib.suppress(FileNotFoundError):
            freed += path.stat().st_size
            path.unlink()
    return freed
