"""Explain why a dataset cache cannot be written, and how to move it."""

import contextlib
import errno
from collections.abc import Iterator

from swift_guard.errors import SwiftGuardError

_EXPLANATIONS = {
    errno.ENOSPC: 'its disk is full',
    errno.EDQUOT: 'your disk quota is used up',
    errno.EROFS: 'it is read-only',
    errno.EACCES: 'this user may not write there',
    errno.EPERM: 'this user may not write there',
}


@contextlib.contextmanager
def explain_write_errors(caches: dict[str, str]) -> Iterator[None]:
    """Turn a failed write to one of the caches into an error that names the folder, the cause and the remedy.

    `caches` maps each cache folder to the environment variable that moves it. Other errors pass through unchanged.
    """
    try:
        yield
    except SwiftGuardError:
        raise
    except Exception as error:
        # The `datasets` library wraps an OSError in errors of its own.
        for cause in _error_chain(error):
            message = _explain(cause, caches)
            if message:
                raise SwiftGuardError(message) from error
        raise


def _error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, then its cause, and so on."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _explain(error: BaseException, caches: dict[str, str]) -> str | None:
    """Return the message for the user, or None if the error is not a failed write to one of the caches."""
    if not isinstance(error, OSError) or error.errno not in _EXPLANATIONS:
        return None

    # A failed `write` call names no file. Any of the caches may then be the one at fault.
    path = str(error.filename or '')
    suspects = {folder: variable for folder, variable in caches.items() if not path or path.startswith(folder)}
    if not suspects:
        return None

    folders = ' or '.join(suspects)
    variables = ' and '.join(suspects.values())
    return (
        f'Cannot write to the dataset cache {folders}: {_EXPLANATIONS[error.errno]}. '
        f'Fix that, or set {variables} to a writable folder with free space.'
    )
