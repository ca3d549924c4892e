"""A file's text, whatever it is compressed with and encoded in."""

import io
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from swift_guard import SwiftGuardError, settings

MAX_ROW_CHARACTERS = 64 << 20
_BLOCK, _SAMPLE_BYTES = 1 << 20, 200_000
_COMPRESSED = ('.gz', '.gzip', '.bz2', '.xz', '.zst', '.zstd', '.zip')
_DAMAGE = re.compile(r'(EOF|OS|LZMA|Zstd|Isal)Error|Bad(Gz|Z)ipFile|error')  # each decompressor has its own
_UNICODE = ('utf-8', 'utf-8-sig', 'utf-16', 'utf-16-le', 'utf-16-be', 'utf-32', 'utf-32-le', 'utf-32-be')
_LIKE_GB18030, _ENOUGH_TO_TELL = ('big5', 'euc-jp', 'euc-kr'), 64  # bytes: a shorter Chinese text can pass for these
# GB2312 keeps its punctuation, and its 3,755 most common characters, under these first bytes.
_PUNCTUATION_BYTES = range(0xA1, 0xA4)
_COMMON_BYTES = range(0xB0, 0xD8)
_LAST_HANGUL_BYTE = 0xC8  # EUC-KR's syllables decode as the common characters up to this first byte
_ENOUGH_TO_TELL_HANGUL = 8  # characters: in Chinese, about 4 in 10 come after that byte
_NAME_IT = f'save the file as UTF-8 or name its encoding in {settings.ENCODING.name}.'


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


@contextmanager
def binary(path: Path) -> Iterator[IO[bytes]]:
    from xopen import xopen

    # By its descriptor, so that the content decides the format, and not the name.
    with open(os.open(path, os.O_RDONLY), 'rb') as file:
        try:
            with _only_member(path) if file.peek(4).startswith(b'PK\3\4') else xopen(file, 'rb', threads=0) as stream:
                yield stream
        except Exception as error:
            if getattr(error, 'errno', None) or not _DAMAGE.fullmatch(type(error).__name__):
                raise
            raise Malformed(path, None, f'The archive is damaged or cut short ({error}). Copy it again.') from None


def _telling_lines(path: Path, limit: float) -> bytes:
    """Plain ASCII says nothing about an encoding, and much of it drowns what does."""
    found = b''
    with binary(path) as stream:
        while len(found) < _SAMPLE_BYTES and limit > 0 and (block := stream.read(_BLOCK) + stream.readline(_BLOCK)):
            limit -= len(block)
            if 0 in block:  # UTF-16 or UTF-32, whose lines do not end with the byte
                return found + block
            if not block.isascii():
                found += b''.join(line for line in block.splitlines(True) if not line.isascii())
    return found


def _reads_as_chinese(sample: bytes, is_short: bool) -> bool:
    """Tell whether the sample gives mostly common characters in GB18030. Many other encodings decode as rare ones."""
    characters = [char for char in sample[:_SAMPLE_BYTES].decode('gb18030', errors='ignore') if not char.isascii()]
    first_bytes = []
    for char in characters:
        first = char.encode('gb2312', errors='replace')[0]
        if first in _COMMON_BYTES or first in _PUNCTUATION_BYTES:
            first_bytes.append(first)
    if not is_short:  # traditional Chinese has about a third of its characters outside GB2312
        return len(first_bytes) >= 0.4 * len(characters)
    if len(first_bytes) >= _ENOUGH_TO_TELL_HANGUL and max(first_bytes) <= _LAST_HANGUL_BYTE:
        return False
    return len(first_bytes) >= 0.75 * len(characters)


def encoding_of(path: Path, limit: float = float('inf')) -> tuple[str, str | None]:
    """Judged by the first `limit` bytes. With a warning, if it is a guess."""
    import chardet

    sample = _telling_lines(path, limit)
    if sample[:2].count(0) == 1 and any(sample[2:4]):  # chardet takes this for binary if most of it is Chinese
        return 'utf-16-le' if sample[0] else 'utf-16-be', None
    others = _LIKE_GB18030 if sum(byte > 127 for byte in sample[:_SAMPLE_BYTES]) > _ENOUGH_TO_TELL else ()
    candidates = (*_UNICODE, 'gb18030', *others)
    guess = chardet.detect(sample, include_encodings=candidates, no_match_encoding=None, compat_names=False)['encoding']
    if guess in _UNICODE or not guess or settings.ENCODING.is_set():
        return guess if guess in _UNICODE else settings.ENCODING.get() or 'utf-8', None
    line = next(iter(sample.splitlines())).decode(guess, errors='replace')
    start = max(0, next((at for at, char in enumerate(line) if not char.isascii()), 0) - 20)
    doubt = f'A line then reads {line[start : start + 100]!r}. If that is wrong, {_NAME_IT}'
    if guess != 'gb18030':
        raise Malformed(path, None, f'It looks like {guess}, which is read only on request. {doubt}')
    if not _reads_as_chinese(sample, is_short=not others):
        remedy = f'A line then reads {line[start : start + 100]!r}. To go on, {_NAME_IT}'
        raise Malformed(path, None, f'It is not UTF-8, and does not read as Chinese in GB18030. {remedy}')
    return guess, f'{path} is not UTF-8, and is read as GB18030. {doubt}'


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Line ends are kept as they are."""
    try:
        with binary(path) as stream, io.TextIOWrapper(stream, encoding, newline='') as text:
            yield text
    except UnicodeError:
        with binary(path) as stream, io.TextIOWrapper(stream, encoding, errors='replace') as text:
            line = next((number for number, line in enumerate(text, 1) if '\ufffd' in line), None)
        raise Malformed(path, line, f'The text is not {encoding.upper()}. Fix that line, or {_NAME_IT}') from None


def lines(path: Path, encoding: str) -> Iterator[str]:
    with opened(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ''), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(path, number)
            yield line
