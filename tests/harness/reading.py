"""Load dataset files through upstream's `load_dataset`. One forked process loads many files, to save time."""

import logging

from tests.harness.ranks import in_process


def load(path, **options):
    """Return the rows, or the error as text, and what swift-guard logged. Call this in a forked process."""
    from swift.dataset import load_dataset

    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger('swift_guard').addHandler(handler)
    try:
        train, validation = load_dataset(str(path), use_hf=True, **options)
        rows = [{key: value for key, value in row.items() if key != 'dataset'} for row in (*train, *(validation or ()))]
    except BaseException as error:
        rows = f'{type(error).__name__}: {error}'
    finally:
        logging.getLogger('swift_guard').removeHandler(handler)
    return rows, '\n'.join(said)


def _load_each(paths, options):
    return {path.name: load(path, **options) for path in paths}


def load_files(files, folder, env=None, **options):
    """Write and load the files, and return each name's result of `load`. `files` maps names to text or bytes."""
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return in_process(_load_each, [folder / name for name in files], options, env=env)


def chats(pairs):
    """Return one row in the `messages` format for each pair of a question and a response."""
    return [{'messages': [{'role': 'user', 'content': q}, {'role': 'assistant', 'content': a}]} for q, a in pairs]
