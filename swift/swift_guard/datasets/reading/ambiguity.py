"""Checks that tell whether a record has more than one reading, and the errors for a record that does.

Unpatched ms-swift refuses many files that the reader accepts. A wrong guess about such a file would train the wrong
text with no error, which is worse than the refusal.
"""

import json
import re

from swift_guard.datasets.reading.columns import normalise_name
from swift_guard.upstream import Row

MAX_COLUMNS_SHOWN = 20  # in one message

# Column names that describe a row, such as `prompt_id`, `data_source` and `score_chosen`.
_METADATA_NAME = re.compile(
    r'(.*[_ -])?(id|ids|idx|index|uid|uuid|hash|source|src|origin|dataset|split|subset|model|lang|language|category'
    r'|domain|type|tag|tags|license|channel|date|time|timestamp|score|scores|rating|version|meta|metadata)'
    r'([_ -](chosen|rejected))?|unnamed: \d+'
)
_NUMBER = re.compile(r'[-+]?[\d.]+([eE][-+]?\d+)?')
_MAX_WORD_CHARACTERS = 40  # longer than any word of ordinary English

# Keys under which chat exports, API responses and question-answering datasets keep the text of a message.
_TEXT_KEYS = frozenset({'text', 'content', 'contents', 'parts', 'utterance', 'choices', 'messages', 'aliases'})
# In the items of a list, these keys also indicate a list of turns or of candidate answers.
_LIST_ITEM_KEYS = _TEXT_KEYS | {'role', 'speaker', 'assistant', 'gpt', 'answer', 'response', 'body'}


class AmbiguousFile(Exception):
    """The file can be read in more than one way, so reading stops."""


class AmbiguousAnswer(Exception):
    """The row's answer is unclear. The row keeps its question, because GRPO and GKD need no answer.

    If the row has no question either, it is dropped, and this message becomes its `reason`, a released JSON value.
    """


def columns_flag(column: str, meaning: str) -> str:
    """Return the `--columns` flag that gives a column this meaning."""
    mapping = json.dumps({column: meaning}, ensure_ascii=False)
    return f"--columns '{mapping}'"


def list_columns(fields: Row) -> str:
    """Return the names of a row's first columns, for a message."""
    return ', '.join(list(fields)[:MAX_COLUMNS_SHOWN])


def is_prose(value: object) -> bool:
    """Tell whether a value is running text, as opposed to a single word such as a name or a label."""
    if not isinstance(value, str):
        return False
    text = value.strip()
    # Chinese has no spaces between words, so any text that is not ASCII counts.
    return len(text.split()) > 1 or len(text) > _MAX_WORD_CHARACTERS or not text.isascii()


def possible_prompts(columns: Row) -> list[str]:
    """Return the names of the columns that could hold a prompt: those that are not empty, numeric or metadata."""
    names = []
    for name, value in columns.items():
        if not value or isinstance(value, (int, float)) or _METADATA_NAME.fullmatch(normalise_name(name)):
            continue
        if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
            continue
        names.append(name)
    return names


def unknown_prompt_message(candidates: list[str]) -> str:
    """Return the message for a row with answers but no known prompt column. `candidates` may hold the prompt.

    The message is also the `reason` of some dropped rows, so it must not be reworded.
    """
    listed = ', '.join(map(repr, candidates[:MAX_COLUMNS_SHOWN]))
    return (
        f'No column is known to hold the prompt, which may be in {listed}. '
        f'Name the prompt column, as in {columns_flag(candidates[0], "query")}. '
        'If the answers already include the prompt, remove the other columns.'
    )


def may_wrap_text(value: object) -> bool:
    """Tell whether an object or a list may be a wrapper around the text, and not JSON for the model to write."""
    if isinstance(value, dict):
        keys = set(map(normalise_name, value))
        if keys == {'value'} or keys == {'message'} or isinstance(value.get('message'), dict):
            return True
        return not keys.isdisjoint(_TEXT_KEYS)
    if not isinstance(value, list):
        return False
    for item in value:
        if isinstance(item, str) or may_wrap_text(item):
            return True
        if isinstance(item, dict) and not _LIST_ITEM_KEYS.isdisjoint(map(normalise_name, item)):
            return True
    return False
