"""Parsed and tokenised rows, kept under a digest of everything that went into them. Entries never change."""

import contextlib
import math
import os
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import swift_guard
from swift_guard.datasets import writer
from swift_guard.datasets.findings import Findings
from swift_guard.datasets.sources import is_writable
from swift_guard.files import drafting, read_json, write_json
from swift_guard.patching.versions import installed_version
from swift_guard.upstream import Dataset, Json, Table, datasets, pa

FORMAT_VERSION = 1
ROWS, TOKENS = 'rows', 'tokens'
_LIBRARIES = ('ms-swift', 'datasets', 'pyarrow', 'transformers', 'tokenizers')


class _Unset(int):
    """`--load_from_cache_file` when it was not given: false to upstream, whose caches can be stale, but not to us."""


UNSET = _Unset(0)


def may_reuse(load_from_cache_file: object) -> bool:
    return isinstance(load_from_cache_file, _Unset) or bool(load_from_cache_file)


def folder() -> Path:
    """A job on dataset folders or on Hugging Face's hub may have only that library's cache."""
    from modelscope.hub.utils.utils import get_cache_dir

    root = Path(get_cache_dir(), 'datasets') if is_writable(get_cache_dir()) else datasets.config.HF_DATASETS_CACHE
    return Path(root, 'swift_guard', f'v{FORMAT_VERSION}').absolute()


def digest(blocks: Iterable[bytes]) -> str:
    import xxhash

    result = xxhash.xxh3_128()
    for block in blocks:
        result.update(block)
    return result.hexdigest()


def file_digest(path: Path) -> str:
    with path.open('rb') as file:
        return digest(iter(lambda: file.read(1 << 20), b''))


@cache
def own_source() -> str:
    """Digest the code that reads and tokenises rows. Between releases, the version alone would miss a change."""
    package = Path(swift_guard.__file__).parent
    files = sorted((package / 'datasets').rglob('*.py'))
    return digest(path.read_bytes() for path in files)


def _software() -> list[object]:
    # This patch changes tokens, and it may be off by choice or because of the installed ms-swift.
    uses_message_fields = 'message-fields' in swift_guard.active_patches()
    return [swift_guard.__version__, own_source(), uses_message_fields, *map(installed_version, _LIBRARIES)]


class Entry:
    """An Arrow file, and a description that is written after it."""

    def __init__(self, kind: str, source: str, *inputs: object) -> None:
        self._kind, self._source, self.folder = kind, source, folder()
        self._key = digest([ascii((_software(), kind, source, inputs)).encode()])
        self._arrow, self._description = (self.folder / f'{self._key}.{suffix}' for suffix in ('arrow', 'json'))
        self._rows = 0

    def findings(self) -> Findings | None:
        """None unless the entry is there and whole."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = read_json(self._description, math.inf) or {}
            if saved['bytes'] == self._arrow.stat().st_size:
                return Findings.from_json(saved)
        return None

    @contextlib.contextmanager
    def writing(self, findings: Findings) -> Iterator[None]:
        """Call `write` in the block. No lock is needed: two jobs would publish the same bytes."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._draft = self.folder / f'{writer.temporary_prefix(str(self.folder))}{uuid.uuid4().hex}'
        with drafting(self._arrow, self._draft):
            yield
            size = self._draft.stat().st_size
            # Another job may have the old file mapped, and on NFS it would lose it.
            if self._arrow.is_file() and file_digest(self._arrow) == file_digest(self._draft):
                self._draft.unlink()
        about = {'format_version': FORMAT_VERSION, 'kind': self._kind, 'source': self._source, 'rows': self._rows}
        write_json(self._description, {**about, 'bytes': size, **findings.as_json()})

    def write(self, tables: Iterator[Table]) -> None:
        with self._draft.open('wb') as file:
            first = next(tables)
            with pa.ipc.new_stream(file, first.schema) as stream:
                for table in (each for part in ([first], tables) for each in part):
                    stream.write_table(table)
                    self._rows += len(table)
            file.flush()
            os.fsync(file.fileno())

    def open(self) -> Dataset:
        from datasets import Dataset
        from datasets.table import MemoryMappedTable

        with contextlib.suppress(OSError):
            self._description.touch()  # when it was last used
        return Dataset(MemoryMappedTable.from_file(str(self._arrow)), fingerprint=self._key)


def entries() -> list[Json]:
    found = []
    for path in folder().glob('*.json'):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = read_json(path, math.inf) or {}
            about = {key: saved[key] for key in ('kind', 'source', 'rows', 'bytes')}
            found.append({**about, 'used': path.stat().st_mtime})
    return sorted(found, key=lambda entry: entry['used'])


def clear() -> int:
    """The bytes freed."""
    freed = 0
    for path in folder().glob('*'):
        with contextlib.suppress(FileNotFoundError):
            freed += path.stat().st_size
            path.unlink()
    return freed
