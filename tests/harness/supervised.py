"""Show which text of a row counts towards the loss, after upstream's loader and template. It is put in [[brackets]]."""

import itertools
import json
import logging

from tests.harness.ranks import in_process
from tests.harness.reading import load


def _marked(template, encoded, side=''):
    """Return the decoded text, with the supervised parts in brackets and each end of a message as `|`."""
    pairs = zip(encoded[f'{side}input_ids'], encoded[f'{side}labels'], strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1] != -100)
    texts = ((on, template.tokenizer.decode([token for token, _ in run])) for on, run in runs)
    text = ''.join(f'[[{text}]]' if on else text for on, text in texts)
    return text.replace('<|im_start|>', '').replace('<|im_end|>\n', '|').replace('<|im_end|>', '|')


def _teach(flags, paths):
    """Load and encode each file in this process. Return what `taught` describes."""
    from swift.arguments import BaseArguments

    template, taught = BaseArguments(use_hf=True, **flags).get_template(), {}
    for path in paths:
        log = path.with_suffix('.log')  # which upstream's worker processes write to as well
        logging.getLogger('swift_guard').handlers = [logging.FileHandler(log, 'w')]
        rows, _ = load(path)
        try:
            texts = [rows] if isinstance(rows, str) else [text for row in rows for text in _texts(template, row)]
        except Exception as error:
            texts = [f'{type(error).__name__}: {error}']
        taught[path.stem] = texts, log.read_text()
    return taught


def _texts(template, row):
    row = {key: value for key, value in row.items() if value is not None}
    is_pair = not row.keys().isdisjoint({'rejected_response', 'rejected_messages'})
    template.set_mode('rlhf' if is_pair else 'train')
    encoded = template.encode(row)
    return [_marked(template, encoded, side) for side in (('chosen_', 'rejected_') if is_pair else ('',))]


def taught(model, rows, folder, env=None, parquet=False, **flags):
    """Return, for each name, the row's texts with brackets and what swift-guard logged. `rows` maps names to rows."""
    import pyarrow.parquet

    paths = [folder / f'{name}.{"parquet" if parquet else "jsonl"}' for name in rows]
    for path, row in zip(paths, rows.values(), strict=True):
        if parquet:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
        else:
            path.write_text(json.dumps(row) + '\n')
    flags = {**model, 'model': str(model['model']), 'max_length': 4096, **flags}
    return in_process(_teach, flags, paths, env=env)


def say(role, content=None, **fields):
    """Return one message."""
    return {'role': role, 'content': content, **fields}
