"""Find the prompt of a preference pair that has no prompt column.

TRL's "implicit prompt" format repeats the prompt at the start of both answers. Two ordinary answers also often begin
with the same words, so the common start is taken for the prompt only if nothing suggests that it is elsewhere.
"""

import os
import re

from swift_guard.datasets.findings import Unusable
from swift_guard.datasets.reading import guesses
from swift_guard.datasets.reading.guesses import Ambiguous
from swift_guard.upstream import Row

_SPEAKER = re.compile(r'(?:^|\n\n)(Human|Assistant): ?')
_SIDES = ('chosen', 'rejected')
# A file in this format may have a few broken rows. With more than one in so many, it is in another format.
_SPLIT_ROWS_PER_BROKEN_ROW = 10


def _transcript(text: object) -> list[Row] | None:
    """Return the messages of a conversation that is written as one text, as in Anthropic's HH-RLHF."""
    if not isinstance(text, str) or not text.lstrip('\n').startswith('Human:') or '\n\nAssistant:' not in text:
        return None
    _, *words = _SPEAKER.split(text.lstrip('\n'))
    return [{'role': who.lower(), 'content': said} for who, said in zip(words[::2], words[1::2], strict=True)]


def read_transcripts(row: Row) -> None:
    """Turn two answers that are whole transcripts into messages, unless the row's prompt asks something else."""
    chosen = _transcript(row['chosen'])
    rejected = _transcript(row['rejected'])
    if not chosen or not rejected:
        return
    prompt = row.get('query')
    if isinstance(prompt, str):
        prompt = prompt.strip()
        repeats_the_prompt = prompt.startswith('Human:') and row['chosen'].lstrip().startswith(prompt)
        asks_the_prompt = any(turn['role'] == 'human' and turn['content'].strip() == prompt for turn in chosen)
        if not repeats_the_prompt and not asks_the_prompt:
            return
        del row['query']
    row.update(chosen=chosen, rejected=rejected)


def _has_its_own_question(answer: object) -> bool:
    """Tell whether an answer is a list of several turns, whose roles are checked later."""
    return isinstance(answer, list) and len(answer) > 1


class ImplicitPrompts:
    """Splits pairs into a prompt and two answers, and counts the evidence that the file is in this format."""

    def __init__(self) -> None:
        self.explicit = 0  # pairs that have a prompt column
        self._split = 0
        self._without_common_start = 0

    def find(self, row: Row) -> None:
        """Give a pair that has no prompt column the common start of its answers as `query`, if that is safe."""
        if _has_its_own_question(row['chosen']):
            return
        if self.explicit:
            raise Unusable('It has no prompt')
        others = {name: value for name, value in row.items() if name not in _SIDES}
        candidates = guesses.possible_prompts(others)
        if candidates:
            raise guesses.unnamed_prompt(candidates)

        chosen = row['chosen']
        rejected = row['rejected']
        if not isinstance(chosen, str) or not isinstance(rejected, str) or chosen == rejected:
            return
        prompt = os.path.commonprefix([chosen, rejected]).rpartition(' ')[0]
        if not prompt:
            self._without_common_start += 1
            return
        self._split += 1
        row.update(query=prompt, chosen=chosen[len(prompt) :], rejected=rejected[len(prompt) :])

    def require_a_consistent_file(self) -> None:
        """Raise `Ambiguous` if later rows have shown that the common starts were probably not prompts."""
        if not self._split:
            return
        if self.explicit:
            evidence = f'{self.explicit} other pairs have a prompt column'
        elif self._without_common_start * _SPLIT_ROWS_PER_BROKEN_ROW > self._split:
            evidence = f'the answers of {self._without_common_start} other pairs have no common start'
        else:
            return
        raise Ambiguous(
            f"{self._split} pairs have no prompt column. The common start of their 'chosen' and 'rejected' may not be "
            f"the prompt, because {evidence}. Give each row a 'prompt', or name the prompt column with --columns."
        )
