"""Seeded datasets whose rows differ in length."""

import json
import random
import string

WORDS = ['red', 'green', 'blue', 'one', 'two', 'three', 'cat', 'dog', 'owl', 'sun', 'rain', 'snow']


def _words(rng, most):
    return ' '.join(rng.choices(WORDS, k=rng.randint(1, most)))


def chat_rows(count, seed=0):
    """Return rows with one question and one response."""
    rng = random.Random(seed)
    return [
        {'messages': [{'role': 'user', 'content': _words(rng, 6)}, {'role': 'assistant', 'content': _words(rng, 10)}]}
        for _ in range(count)
    ]


def preference_rows(count):
    """Return `chat_rows` with a rejected response in each row."""
    rng = random.Random(1)
    return [{**row, 'rejected_response': f'no {_words(rng, 8)}'} for row in chat_rows(count)]


def image_rows(count, folder):
    """Return `chat_rows` with an image in every second row. The images are saved in the folder."""
    from PIL import Image

    rng = random.Random(2)
    rows = chat_rows(count)
    for index, row in list(enumerate(rows))[::2]:
        size = (64, rng.choice([64, 96]))
        path = folder / f'{index}.png'
        Image.frombytes('RGB', size, rng.randbytes(size[0] * size[1] * 3)).save(path)
        row['messages'][0]['content'] = '<image>' + row['messages'][0]['content']
        row['images'] = [str(path)]
    return rows


def write_jsonl(path, rows):
    """Write the rows, creating the folder if needed, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(''.join(json.dumps(row) + '\n' for row in rows))
    return path


def with_ragged_answers(rows, seed=0, median=20, longest=120):
    """Replace the responses with random letters of log-normal lengths, in place, and return the rows."""
    rng = random.Random(seed)

    def text():
        return ''.join(
            rng.choices(string.ascii_lowercase, k=min(longest, 1 + int(median * rng.lognormvariate(0, 0.9))))
        )

    for row in rows:
        row['messages'][-1]['content'] = text()
        row.update({'rejected_response': text()} if 'rejected_response' in row else {})
    return rows
