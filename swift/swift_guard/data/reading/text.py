"""A file's text, whatever it is compressed with and encoded in."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from swift_guard.errors import SwiftGuardError

MAX_ROW_CHARACTERS = 64 << 20
_BLOCK_BYTES = 1 << 20
_COMPRESSED = ('.gz', '.gzip', '.bz2', '.xz', '.zst', '.zstd', '.zip')
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: 'utf-32',
    codecs.BOM_UTF32_BE: 'utf-32',
    codecs.BOM_UTF16_LE: 'utf-16',
    codecs.BOM_UTF16_BE: 'utf-16',
    codecs.BOM_UTF8: 'utf-8-sig',
}


class Record(NamedTuple):
    line: int
    fields: Any
    spells_surrogates: bool = False


class Malformed(SwiftGuardError):
    def __init__(self, path: Path | str, line: int | None = None, problem: str = '') -> None:
        # With one argument it is the whole message, as when a data-loading worker's error is raised again.
        super().__init__(f'{path}, line {line}: {problem}' if line else f'{path}: {problem}' if problem else path)


def too_large(path: Path, line: int) -> Malformed:
    limit = f'{MAX_ROW_CHARACTERS >> 20} Mi characters'
    return Malformed(path, line, f'A row is over {limit}, or is never closed. Split it, or keep one row on each line.')


def extension(path: Path) -> str:
    """Under any compression's."""
    name = path.with_suffix('') if path.suffix.lower() in _COMPRESSED else path
    return name.suffix.lower()


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith('/') and not name.startswith('__MACOSX/')]
        if len(names) != 1:
            raise Malformed(path, None, f'The archive holds {len(names)} files. Unpack it, and name the ones to use.')
        return archive.open(names[0])


def _zstd(path: Path) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(str(path), 'zstd'))


@contextmanager
def binary(path: Path) -> Iterator[IO[bytes]]:
    with path.open('rb') as file:
        magic = file.read(10)
    openers: dict[bytes, Any] = {b'\x1f\x8b': gzip.open, b'\xfd7zXZ': lzma.open, b'(\xb5/\xfd': _zstd}
    openers.update({b'PK\x03\x04': _only_member, b'BZh' + magic[3:4] + b'1AY&SY': bz2.open})
    opener = next((opener for start, opener in openers.items() if magic.startswith(start)), None)
    try:
        with opener(path) if opener else path.open('rb') as stream:
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, OSError) as error:
        if not opener or getattr(error, 'errno', None):
            raise
        raise Malformed(path, None, f'The compressed data is damaged or cut short ({error}). Copy it again.') from None


def _first_bad_line(path: Path, encoding: str, limit: float) -> int | None:
    decoder, line, done = codecs.getincrementaldecoder(encoding)(), 1, 0
    with binary(path) as stream:
        while done < limit:
            block = stream.read(_BLOCK_BYTES)
            try:
                line += decoder.decode(block, final=not block).count('\n')
            except UnicodeDecodeError as error:
                return line + error.object[: error.start].count(b'\n')
            if not block:
                break
            done += len(block)
    return None


def _reads_as_chinese(path: Path, limit: float) -> bool:
    """Western, Russian, Japanese, Korean and Big5 text often decodes as GB18030 too, but not to everyday characters."""
    sample, done = bytearray(), 0
    with binary(path) as stream, io.TextIOWrapper(stream, 'gb18030', errors='ignore') as text:
        while len(sample) < 4000 and done < limit and (block := text.read(1 << 14)):
            done += len(block)
            if not block.isascii():
                sample += b''.join(c.encode('gb2312', errors='ignore') or b'??' for c in block if not c.isascii())
    rows = sample[::2]
    everyday = sum(0xB0 <= row <= 0xD7 or row in (0xA1, 0xA3) for row in rows)
    beyond_hangul = any(0xC8 < row <= 0xD7 for row in rows)
    return everyday >= 0.8 * len(rows) and beyond_hangul


def encoding_of(path: Path, limit: float = float('inf')) -> str:
    """Judged by the first `limit` bytes."""
    with binary(path) as stream:
        head = stream.read(4096)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if not marked and head[:2].count(0) == 1:
        marked = 'utf-16-le' if head[0] else 'utf-16-be'
    if (line := _first_bad_line(path, marked or 'utf-8', limit)) is None:
        return marked or 'utf-8'
    if not marked and _first_bad_line(path, 'gb18030', limit) is None and _reads_as_chinese(path, limit):
        return 'gb18030'
    expected = marked.removesuffix('-sig').upper() if marked else 'UTF-8, and not clearly Chinese in GB18030'
    raise Malformed(path, line, f'The text is not {expected}. Fix that line, or save the file as UTF-8.')


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Line ends are kept as they are."""
    try:
        with binary(path) as stream, io.TextIOWrapper(stream, encoding, newline='') as text:
            yield text
    except UnicodeDecodeError:
        line = _first_bad_line(path, encoding, float('inf'))
        raise Malformed(path, line, f'The text is not {encoding} like the start. Save the file as UTF-8.') from None


def lines(path: Path, encoding: str) -> Iterator[str]:
    with opened(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ''), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(path, number)
            yield line
