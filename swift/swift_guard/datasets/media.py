"""Find the media files that a row names, and tell whether they are why it fails to encode. No URL is ever fetched."""

import os
from collections.abc import Iterator

from swift_guard.common.origins import PLACE, decode_place
from swift_guard.datasets import findings, video_errors
from swift_guard.datasets.findings import Finding
from swift_guard.upstream import Row

_MEDIA_COLUMNS = ('images', 'videos', 'audios')  # also with a prefix, as in `rejected_images`
_MEDIA_PART_TYPES = ('image', 'video', 'audio', 'image_url', 'video_url', 'audio_url')
_MAX_PATH_CHARACTERS = 2000  # upstream takes a longer string for base64
_MAX_NAME_CHARACTERS = 255  # the limit of common file systems for one part of a path
_MAX_PATHS_SHOWN = 5


def has_url(row: Row) -> bool:
    """Tell whether encoding the row would fetch something over the network."""
    return any(map(_is_remote, _references_in_row(row)))


def missing_paths(row: Row) -> list[str]:
    """Return the row's local media paths that do not exist."""
    return [path for path in _local_paths(row) if not _exists(path)]


def finding_for(error: Exception, row: Row, index: int) -> Finding:
    """Describe a row that failed to encode. `index` is its position, for a row that does not carry its line."""
    line = None
    row_number = index + 1
    if row.get(PLACE):
        line, row_number = decode_place(row[PLACE])
    decoder_error = video_errors.hidden_error(error)
    error = decoder_error or error
    finding = Finding.from_error(error, row.get('dataset') or 'the dataset', line, row_number)
    if finding.reason != findings.REFUSED:  # the error has given a precise reason
        return finding

    missing = missing_paths(row)
    if missing:
        return finding._replace(reason=findings.MISSING_MEDIA, detail=_format_paths(missing))
    if video_errors.lacks_a_decoder(error):
        return finding._replace(reason=findings.NO_VIDEO_DECODER)
    paths = _local_paths(row)
    if not paths:
        return finding

    finding = finding._replace(detail=f'{_format_paths(paths)}: {finding.detail}')
    # Image libraries raise OSError. Video and audio decoders have errors of their own, which the detail quotes.
    if (decoder_error or isinstance(error, OSError)) and not has_url(row):
        return finding._replace(reason=findings.UNREADABLE_MEDIA)
    return finding


def _references_in_row(row: Row) -> Iterator[str]:
    """Yield every reference to a media file in the row. A reference is a path, a URL or inline data."""
    for name, value in row.items():
        if name.endswith(_MEDIA_COLUMNS):
            yield from _references_in_column(value)
        elif name.endswith(('messages', 'rejected_response')):
            yield from _references_in_messages(value)


def _references_in_column(value: object) -> Iterator[str]:
    """Yield the references in the value of a media column. A video may be a list of frames."""
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from _references_in_column(item)
    elif isinstance(value, dict) and not value.get('bytes'):
        yield from _references_in_column(value.get('path') or value.get('url'))


def _references_in_messages(value: object) -> Iterator[str]:
    """Yield the references in the content parts of messages. Embedding rows nest their messages one list deeper."""
    if isinstance(value, list):
        for item in value:
            yield from _references_in_messages(item)
    elif isinstance(value, dict):
        yield from _references_in_messages(value.get('content'))
        part_type = value.get('type')
        if part_type in _MEDIA_PART_TYPES:
            yield from _references_in_column(value.get(part_type))


def _is_remote(reference: str) -> bool:
    """Tell whether a reference is a URL of another host."""
    if reference.startswith('http'):  # upstream fetches whatever starts like this
        return True
    return '://' in reference[:20] and not reference.startswith('file://')


def _is_inline(reference: str) -> bool:
    """Tell whether a reference is the file's data itself, as a data URL or as base64."""
    if reference.startswith('data:') or len(reference) > _MAX_PATH_CHARACTERS:
        return True
    return len(reference) > _MAX_NAME_CHARACTERS and '.' not in reference  # base64 has no dot


def _local_paths(row: Row) -> list[str]:
    references = _references_in_row(row)
    return [reference for reference in references if not _is_remote(reference) and not _is_inline(reference)]


def _exists(path: str) -> bool:
    """Look for a file where upstream does: in the working folder, and then under ROOT_IMAGE_DIR."""
    path = path.removeprefix('file://')
    path_under_root = os.path.join(os.environ.get('ROOT_IMAGE_DIR', ''), path)
    return os.path.exists(path) or os.path.exists(os.path.expanduser(path_under_root))


def _format_paths(paths: list[str]) -> str:
    text = ', '.join(paths[:_MAX_PATHS_SHOWN])
    if len(paths) > _MAX_PATHS_SHOWN:
        text += f' and {len(paths) - _MAX_PATHS_SHOWN} more'
    return text
