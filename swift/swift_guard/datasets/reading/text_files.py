"""Open a dataset file as text, whatever its compression and its encoding."""

import io
import itertools
import math
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from swift_guard import SwiftGuardError, settings

MAX_ROW_CHARACTERS = 64 << 20  # keeps a row that is never closed from filling the memory

_COMPRESSED_SUFFIXES = ('.gz', '.gzip', '.bz2', '.xz', '.zst', '.zstd', '.zip')
_ZIP_MAGIC = b'PK\3\4'
# The names of the exceptions for damaged data. Each decompressor has its own, and zlib's is called `error`.
_DECOMPRESSION_ERROR = re.compile(r'(EOF|OS|LZMA|Zstd|Isal)Error|Bad(Gz|Z)ipFile|error')

_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 200_000  # of lines that are not plain ASCII, from which the encoding is detected
_UNICODE_ENCODINGS = ('utf-8', 'utf-8-sig', 'utf-16', 'utf-16-le', 'utf-16-be', 'utf-32', 'utf-32-le', 'utf-32-be')
# Text in these encodings also decodes as GB18030, to the wrong characters.
_ENCODINGS_LIKE_GB18030 = ('big5', 'euc-jp', 'euc-kr')
# A Chinese text with at most this many non-ASCII bytes can be mistaken for one of those encodings.
_SHORT_SAMPLE_BYTES = 64

# GB2312 keeps its punctuation, and its 3,755 most common characters, under these first bytes.
_PUNCTUATION_BYTES = range(0xA1, 0xA4)
_COMMON_BYTES = range(0xB0, 0xD8)
# The share of such characters that a text needs in order to count as Chinese. In a long sample it is low, because
# traditional Chinese has about a third of its characters outside GB2312.
_MIN_COMMON_SHARE_IF_LONG = 0.4
_MIN_COMMON_SHARE_IF_SHORT = 0.75
# Korean syllables in EUC-KR decode as the common characters up to this first byte. In Chinese text, about 4 characters
# in 10 come after that byte, so a few characters are enough to tell the two apart.
_LAST_HANGUL_BYTE = 0xC8
_MIN_CHARACTERS_TO_DETECT_HANGUL = 8

_ENCODING_REMEDY = f'save the file as UTF-8, or set the environment variable {settings.ENCODING.name} to its encoding.'


class Record(NamedTuple):
    """One parsed row of a file, before its columns are given a meaning."""

    line: int  # on which the row begins
    fields: Any
    has_surrogate_escape: bool = False  # whether its JSON has an escape from \ud800 to \udfff


class DetectedEncoding(NamedTuple):
    name: str
    warning: str | None = None  # for the user, if the encoding is a guess


class MalformedFile(SwiftGuardError):
    """A dataset file cannot be read. The message names the file and, where it is known, the line."""

    def __init__(self, path: Path | str, line: int | None = None, problem: str = '') -> None:
        if line:
            super().__init__(f'{path}, line {line}: {problem}')
        elif problem:
            super().__init__(f'{path}: {problem}')
        else:
            # A data loader raises a worker's error again by calling its class with the complete message.
            super().__init__(path)


def row_too_large_error(path: Path, line: int) -> MalformedFile:
    return MalformedFile(
        path,
        line,
        f'A row is over {MAX_ROW_CHARACTERS >> 20} Mi characters long, or lacks a closing bracket or quote. '
        'Add what is missing, shorten the row, or put each row on its own line.',
    )


def extension(path: Path) -> str:
    """Return the file's extension in lower case, ignoring that of a compression: '.csv' for 'a.CSV.gz'."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        path = path.with_suffix('')
    return path.suffix.lower()


@contextmanager
def open_binary(path: Path) -> Iterator[IO[bytes]]:
    """Open the file's bytes, and decompress them if their start shows that they are compressed."""
    from xopen import xopen

    # A file that is opened by its descriptor has no name, so xopen has to detect the compression from the content.
    with open(os.open(path, os.O_RDONLY), 'rb') as file:
        try:
            is_zip = file.peek(len(_ZIP_MAGIC)).startswith(_ZIP_MAGIC)
            with _open_only_member(path) if is_zip else xopen(file, 'rb', threads=0) as stream:
                yield stream
        except Exception as error:
            is_system_error = getattr(error, 'errno', None)
            if is_system_error or not _DECOMPRESSION_ERROR.fullmatch(type(error).__name__):
                raise
            raise MalformedFile(path, None, f'The archive is damaged or cut short ({error}). Copy it again.') from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Open the file's text, with its line ends unchanged. If it does not decode, raise an error that names the line."""
    try:
        with open_binary(path) as stream, io.TextIOWrapper(stream, encoding, newline='') as text:
            yield text
    except UnicodeError:
        line = _first_undecodable_line(path, encoding)
        problem = f'The text is not {encoding.upper()}. Fix that line, or {_ENCODING_REMEDY}'
        raise MalformedFile(path, line, problem) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield the file's lines, with their line ends. Raise for a line that is longer than MAX_ROW_CHARACTERS."""
    with open_text(path, encoding) as text:
        for line_number in itertools.count(1):
            line = text.readline(MAX_ROW_CHARACTERS + 1)
            if not line:
                return
            if len(line) > MAX_ROW_CHARACTERS:
                raise row_too_large_error(path, line_number)
            yield line


def detect_encoding(path: Path, max_bytes: float = math.inf) -> DetectedEncoding:
    """Detect the encoding from the file's first `max_bytes`.

    Raise if the guess is neither Unicode nor Chinese text in GB18030, unless SWIFT_GUARD_ENCODING is set.
    """
    import chardet

    sample = _non_ascii_sample(path, max_bytes)

    # UTF-16 without a byte order mark, which starts with an ASCII character. UTF-32 would have two more zero bytes.
    # chardet takes such a file for binary data if most of it is Chinese.
    if sample[:2].count(0) == 1 and any(sample[2:4]):
        return DetectedEncoding('utf-16-be' if sample[0] == 0 else 'utf-16-le')

    non_ascii_bytes = [byte for byte in sample[:_SAMPLE_BYTES] if byte > 127]
    is_short = len(non_ascii_bytes) <= _SHORT_SAMPLE_BYTES
    candidates: tuple[str, ...] = (*_UNICODE_ENCODINGS, 'gb18030')
    if not is_short:
        candidates += _ENCODINGS_LIKE_GB18030
    detection = chardet.detect(sample, include_encodings=candidates, no_match_encoding=None, compat_names=False)
    guess = detection['encoding']

    if guess in _UNICODE_ENCODINGS:
        return DetectedEncoding(guess)
    if not guess or settings.ENCODING.is_set():
        return DetectedEncoding(settings.ENCODING.get() or 'utf-8')
    return _accept_only_gb18030(path, guess, sample, is_short)


def _accept_only_gb18030(path: Path, guess: str, sample: bytes, is_short: bool) -> DetectedEncoding:
    """Accept a guess of GB18030, with a warning, if the text then reads as Chinese. Raise for any other guess."""
    example = f'In that encoding, one line reads {_example_text(sample, guess)!r}.'
    if guess != 'gb18030':
        raise MalformedFile(
            path,
            None,
            f'The file looks like {guess} text, but swift-guard does not rely on that guess. {example} '
            f'To continue, {_ENCODING_REMEDY}',
        )
    if not _reads_as_chinese(sample, is_short):
        raise MalformedFile(
            path,
            None,
            f'The file is not UTF-8, and does not read as Chinese in GB18030. {example} '
            f'To continue, {_ENCODING_REMEDY}',
        )
    warning = f'{path} is not UTF-8, and is read as GB18030. {example} If that is wrong, {_ENCODING_REMEDY}'
    return DetectedEncoding(guess, warning)


def _example_text(sample: bytes, encoding: str) -> str:
    """Return up to 100 characters of the sample's first line, from shortly before its first non-ASCII character."""
    line = sample.splitlines()[0].decode(encoding, errors='replace')
    start = 0
    for index, character in enumerate(line):
        if not character.isascii():
            start = max(0, index - 20)
            break
    return line[start : start + 100]


def _non_ascii_sample(path: Path, max_bytes: float) -> bytes:
    """Return the file's first lines that are not plain ASCII. ASCII lines would only dilute the evidence."""
    sample = b''
    bytes_read = 0
    with open_binary(path) as stream:
        while len(sample) < _SAMPLE_BYTES and bytes_read < max_bytes:
            block = stream.read(_BLOCK_BYTES) + stream.readline(_BLOCK_BYTES)  # up to the end of a line
            if not block:
                break
            bytes_read += len(block)
            if 0 in block:  # UTF-16 or UTF-32, which cannot be split into lines at a single byte
                return sample + block
            if not block.isascii():
                sample += b''.join(line for line in block.splitlines(keepends=True) if not line.isascii())
    return sample


def _reads_as_chinese(sample: bytes, is_short: bool) -> bool:
    """Tell whether the sample gives mostly common characters in GB18030. Many other encodings decode as rare ones."""
    text = sample[:_SAMPLE_BYTES].decode('gb18030', errors='ignore')
    characters = [character for character in text if not character.isascii()]
    common_first_bytes = []
    for character in characters:
        first_byte = character.encode('gb2312', errors='replace')[0]
        if first_byte in _COMMON_BYTES or first_byte in _PUNCTUATION_BYTES:
            common_first_bytes.append(first_byte)
    common_count = len(common_first_bytes)

    if not is_short:
        return common_count >= _MIN_COMMON_SHARE_IF_LONG * len(characters)
    # For a short sample, chardet was not asked about Korean.
    if common_count >= _MIN_CHARACTERS_TO_DETECT_HANGUL and max(common_first_bytes) <= _LAST_HANGUL_BYTE:
        return False
    return common_count >= _MIN_COMMON_SHARE_IF_SHORT * len(characters)


def _open_only_member(path: Path) -> IO[bytes]:
    """Open the only file in a zip archive. Folders, and the metadata that macOS adds, do not count."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith('/') and not name.startswith('__MACOSX/')]
        if len(names) != 1:
            problem = f'The archive holds {len(names)} files. Unpack it, and pass the files that you want to --dataset.'
            raise MalformedFile(path, None, problem)
        return archive.open(names[0])


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    """Read the file again, and return the number of the first line that has a replacement character."""
    with open_binary(path) as stream, io.TextIOWrapper(stream, encoding, errors='replace') as text:
        for line_number, line in enumerate(text, start=1):
            if '\ufffd' in line:
                return line_number
    return None
