"""Name the cause when a cache cannot be written."""

import contextlib
import errno
from collections.abc import Iterator

from swift_guard.errors import SwiftGuardError

_CAUSES = {
    errno.ENOSPC: 'its disk is full',
    errno.EDQUOT: 'your disk quota is used up',
    errno.EROFS: 'it is read-only',
    **dict.fromkeys((errno.EACCES, errno.EPERM), 'this user may not write there'),
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def explained(caches: dict[str, str]) -> Iterator[None]:
    """`caches` maps each folder to the variable that moves it."""
    try:
        yield
    except SwiftGuardError:
        raise
    except Exception as error:
        for cause in _chain(error):
            if isinstance(cause, OSError) and cause.errno in _CAUSES:
                path = str(cause.filename or '')
                # A failed write names no file.
                suspects = {folder: name for folder, name in caches.items() if not path or path.startswith(folder)}
                if suspects:
                    raise SwiftGuardError(
                        f'Cannot write to the dataset cache {" or ".join(suspects)}: {_CAUSES[cause.errno]}. '
                        f'Fix that, or set {" and ".join(suspects.values())} to a writable folder with free space.'
                    ) from error
        raise
