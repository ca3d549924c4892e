"""Name the Parquet or Arrow file that cannot be read. The errors of pyarrow describe the bytes, but name no file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.log import printable
from swift_guard.upstream import pa

_ARROW_FILE_MAGIC = b'ARROW1'  # starts Arrow's file format, but not its stream format


@contextlib.contextmanager
def name_damaged_file(path: Path) -> Iterator[None]:
    """If the block fails to read `path`, a file or a folder, look for a damaged file there and raise with its name."""
    try:
        yield
    except Exception as error:
        if _is_read_error(error) or _is_read_error(error.__cause__):
            message = _describe_first_damaged_file(path)
            if message:
                raise SwiftGuardError(printable(message)) from error
        raise


def _is_read_error(error: BaseException | None) -> bool:
    return isinstance(error, (pa.ArrowException, OSError))


def _describe_first_damaged_file(path: Path) -> str | None:
    """Read each Parquet and Arrow file at `path`, and return a message about the first one that fails."""
    files = sorted(path.rglob('*')) if path.is_dir() else [path]
    for file in files:
        try:
            if file.suffix.lower() in ('.parquet', '.arrow') and file.is_file():
                _read_to_the_end(file)
        except (pa.ArrowException, OSError) as error:
            problem = str(error).strip().rstrip('.')
            return f'{file} is damaged: {problem}. Copy or download it again.'
    return None


def _read_to_the_end(file: Path) -> None:
    """Read all of a Parquet or Arrow file, so that any damage raises an error."""
    import pyarrow.parquet as pq

    if file.suffix.lower() == '.parquet':
        for _ in pq.ParquetFile(file).iter_batches():
            pass
        return
    with pa.memory_map(str(file)) as source:
        if source.read_at(len(_ARROW_FILE_MAGIC), 0) == _ARROW_FILE_MAGIC:
            pa.ipc.open_file(source).read_all()
        else:
            pa.ipc.open_stream(source).read_all()
