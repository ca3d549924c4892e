"""Name the Parquet or Arrow file that cannot be read. Their libraries say only what is wrong with its bytes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.log import printable
from swift_guard.upstream import pa


def _read_through(file: Path) -> None:
    import pyarrow.parquet as pq

    if file.suffix.lower() == '.parquet':
        for _ in pq.ParquetFile(file).iter_batches():
            pass
        return
    with pa.memory_map(str(file)) as source:
        is_a_stream = source.read_at(6, 0) != b'ARROW1'
        (pa.ipc.open_stream if is_a_stream else pa.ipc.open_file)(source).read_all()


@contextlib.contextmanager
def named(path: Path) -> Iterator[None]:
    """`path` is a file or a folder, which is searched only after an error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (pa.ArrowException, OSError)) or isinstance(error.__cause__, (pa.ArrowException, OSError)):
            for file in sorted(path.rglob('*')) if path.is_dir() else [path]:
                try:
                    if file.suffix.lower() in ('.parquet', '.arrow') and file.is_file():
                        _read_through(file)
                except (pa.ArrowException, OSError) as problem:
                    message = f'{file} is damaged: {str(problem).strip().rstrip(".")}. Copy or download it again.'
                    raise SwiftGuardError(printable(message)) from error
        raise
