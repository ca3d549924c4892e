"""The media files that a row names, and what they have to do with its failure to encode. No URL is ever fetched."""

import os
from collections.abc import Iterator

from swift_guard.common.origins import PLACE, ROW_BITS
from swift_guard.datasets import findings
from swift_guard.datasets.findings import Finding
from swift_guard.upstream import Row

_COLUMNS = ('images', 'videos', 'audios')
_PART_KEYS = ('image', 'video', 'audio', 'image_url', 'video_url', 'audio_url')
_LONGEST_PATH = 2000  # characters; upstream takes a longer string for base64
_LONGEST_NAME = 255  # characters; the limit of common file systems for one part of a path
_NAMED_PATHS = 5


def _strings_in(value: object) -> Iterator[str]:
    """Yield the paths, URLs and inline data in a column. A video may be a list of frames."""
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
    elif isinstance(value, dict) and not value.get('bytes'):
        yield from _strings_in(value.get('path') or value.get('url'))


def _strings_in_messages(value: object) -> Iterator[str]:
    """Yield the media of content parts. Embedding rows nest their messages one list deeper."""
    if isinstance(value, list):
        for item in value:
            yield from _strings_in_messages(item)
    elif isinstance(value, dict):
        yield from _strings_in_messages(value.get('content'))
        for key in _PART_KEYS:
            if value.get('type') == key:
                yield from _strings_in(value.get(key))


def _sources(row: Row) -> Iterator[str]:
    for name, value in row.items():
        if name.endswith(_COLUMNS):
            yield from _strings_in(value)
        elif name.endswith(('messages', 'rejected_response')):
            yield from _strings_in_messages(value)


def _is_remote(source: str) -> bool:
    # Upstream fetches whatever starts with "http".
    return source.startswith('http') or ('://' in source[:20] and not source.startswith('file://'))


def _is_inline(source: str) -> bool:
    is_base64 = len(source) > _LONGEST_NAME and '.' not in source
    return source.startswith('data:') or len(source) > _LONGEST_PATH or is_base64


def has_url(row: Row) -> bool:
    """Tell whether encoding the row would fetch something over the network."""
    return any(map(_is_remote, _sources(row)))


def _local_paths(row: Row) -> list[str]:
    return [source for source in _sources(row) if not _is_remote(source) and not _is_inline(source)]


def _exists(path: str) -> bool:
    """Look for a file where upstream does: in the working folder, and then under ROOT_IMAGE_DIR."""
    path = path.removeprefix('file://')
    under_the_root = os.path.join(os.environ.get('ROOT_IMAGE_DIR', ''), path)
    return os.path.exists(path) or os.path.exists(os.path.expanduser(under_the_root))


def missing_paths(row: Row) -> list[str]:
    """Return the row's local media paths that do not exist."""
    return [path for path in _local_paths(row) if not _exists(path)]


def _listed(paths: list[str]) -> str:
    text = ', '.join(paths[:_NAMED_PATHS])
    if len(paths) > _NAMED_PATHS:
        text += f' and {len(paths) - _NAMED_PATHS} more'
    return text


def finding_for(error: Exception, row: Row, index: int) -> Finding:
    """Describe a row that failed to encode. `index` is its position, for a row that does not carry its line."""
    line = None
    number = index + 1
    if row.get(PLACE):
        line, number = divmod(row[PLACE], 1 << ROW_BITS)
    finding = Finding.of(error, row.get('dataset') or 'the dataset', line, number)
    if finding.reason != findings.REFUSED:
        return finding
    missing = missing_paths(row)
    if missing:
        return finding._replace(reason=findings.MISSING_MEDIA, detail=_listed(missing))
    paths = _local_paths(row)
    if not paths:
        return finding
    # Image libraries raise OSError. Video and audio decoders have errors of their own, which the detail quotes.
    is_unreadable = isinstance(error, OSError) and not has_url(row)
    reason = findings.UNREADABLE_MEDIA if is_unreadable else findings.REFUSED
    return finding._replace(reason=reason, detail=f'{_listed(paths)}: {finding.detail}')
