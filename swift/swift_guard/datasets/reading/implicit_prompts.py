"""Find the prompt of a preference pair that has no prompt column.

TRL's "implicit prompt" format repeats the prompt at the start of both answers. Two ordinary answers also often begin
with the same words, so the common start is taken for the prompt only if nothing suggests that the prompt is elsewhere.
"""

import os
import re

from swift_guard.datasets.findings import UnusableRow
from swift_guard.datasets.reading import ambiguity
from swift_guard.datasets.reading.ambiguity import AmbiguousFile
from swift_guard.upstream import Row

_TRANSCRIPT_SPEAKER = re.compile(r'(?:^|\n\n)(Human|Assistant): ?')
# A file in this format may have a few broken pairs, whose answers have no common start. If there is more than one
# broken pair for this many good pairs, the file is taken to be in another format.
_GOOD_PAIRS_PER_BROKEN_PAIR = 10


class ImplicitPrompts:
    """Splits pairs into a prompt and two answers, and counts the evidence that the file is in this format."""

    def __init__(self) -> None:
        self.pairs_with_prompt_column = 0
        self._split_pairs = 0
        self._pairs_without_common_start = 0

    def split_off_prompt(self, row: Row) -> None:
        """Give a pair that has no prompt column the common start of its answers as `query`, if that is safe."""
        chosen = row['chosen']
        rejected = row['rejected']
        if isinstance(chosen, list) and len(chosen) > 1:
            return  # a list of several turns has its own question; the roles are checked later
        if self.pairs_with_prompt_column:  # earlier rows have a prompt column, so this row has lost its prompt
            raise UnusableRow('It has no prompt')
        other_columns = {name: value for name, value in row.items() if name not in ('chosen', 'rejected')}
        candidates = ambiguity.possible_prompts(other_columns)
        if candidates:
            raise AmbiguousFile(ambiguity.unknown_prompt_message(candidates))

        if not isinstance(chosen, str) or not isinstance(rejected, str) or chosen == rejected:
            return
        common_start = os.path.commonprefix([chosen, rejected])
        prompt = common_start.rpartition(' ')[0]  # do not cut inside a word
        if not prompt:
            self._pairs_without_common_start += 1
            return
        self._split_pairs += 1
        row.update(query=prompt, chosen=chosen[len(prompt) :], rejected=rejected[len(prompt) :])

    def require_a_consistent_file(self) -> None:
        """Raise `AmbiguousFile` if later rows have shown that the common starts were probably not prompts."""
        if not self._split_pairs:
            return
        if self.pairs_with_prompt_column:
            evidence = f'{self.pairs_with_prompt_column} other pairs have a prompt column'
        elif self._pairs_without_common_start * _GOOD_PAIRS_PER_BROKEN_PAIR > self._split_pairs:
            evidence = f'the answers of {self._pairs_without_common_start} other pairs have no common start'
        else:
            return
        raise AmbiguousFile(
            f"{self._split_pairs} pairs have no prompt column. The common start of their 'chosen' and 'rejected' may "
            f"not be the prompt, because {evidence}. Give each row a 'prompt', or name the prompt column with "
            '--columns.'
        )


def read_transcripts(row: Row) -> None:
    """Turn two answers that are complete transcripts into messages, unless the row's prompt asks something else."""
    chosen = _parse_transcript(row['chosen'])
    rejected = _parse_transcript(row['rejected'])
    if not chosen or not rejected:
        return

    prompt = row.get('query')
    if isinstance(prompt, str):
        prompt = prompt.strip()
        starts_with_prompt = prompt.startswith('Human:') and row['chosen'].lstrip().startswith(prompt)
        asks_the_prompt = any(turn['role'] == 'human' and turn['content'].strip() == prompt for turn in chosen)
        if not starts_with_prompt and not asks_the_prompt:
            return
        del row['query']
    row.update(chosen=chosen, rejected=rejected)


def _parse_transcript(text: object) -> list[Row] | None:
    """Return the messages of a conversation that is written as one text, as in Anthropic's HH-RLHF. Otherwise None."""
    if not isinstance(text, str) or not text.lstrip('\n').startswith('Human:') or '\n\nAssistant:' not in text:
        return None
    # Splitting gives ['', speaker, content, speaker, content, ...].
    pieces = _TRANSCRIPT_SPEAKER.split(text.lstrip('\n'))
    speakers = pieces[1::2]
    contents = pieces[2::2]
    return [{'role': speaker.lower(), 'content': content} for speaker, content in zip(speakers, contents, strict=True)]
