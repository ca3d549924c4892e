"""Find what unpatched ms-swift gets wrong in a job's training data, from a sample of each local file.

A file that is gone, on a hub or in a format such as Parquet gives no evidence, and is passed over. `_examine` looks at
each file once. The public functions then decide which of its observations matter for a job.
"""

import ast
import contextlib
import re
from enum import Enum, auto
from functools import lru_cache
from types import SimpleNamespace

from swift_guard.audit.facts import JobFacts
from swift_guard.datasets import file_sample, reasoning, upstream_columns
from swift_guard.datasets.findings import UnusableRow
from swift_guard.datasets.reading import message_formats
from swift_guard.patching import Possibly, Versions
from swift_guard.run import job_datasets
from swift_guard.run.job_datasets import LocalFile
from swift_guard.upstream import ROLLOUT_METHODS, Row

Evidence = str | Possibly | None

# The roles that a template knows. Upstream also accepts a few other names for them, and the reader many more.
_STANDARD_ROLES = ('system', 'user', 'assistant', 'tool', 'tool_call', 'tool_response')
_UPSTREAM_ROLES = (*_STANDARD_ROLES, 'human', 'gpt', 'bot', 'function_call', 'function_response', 'observation')
# The parts of --loss_scale that give only the weights 0 and 1.
_BINARY_LOSS_SCALES = {'default', 'last_round', 'all', 'ignore_empty_think'}
_DROPS_LOSS_SCALE = Versions('ms-swift', below='4.2')
# A field of upstream's `TemplateMeta`, which args.json holds as that object's repr.
_THINKING_PREFIX = re.compile(r"\b((?:non_)?thinking_prefix)=('[^']{0,200}')")


class _Seen(Enum):
    """What a sample can show."""

    OTHER_ENCODING = auto()
    SHIFTED_COLUMNS = auto()
    IGNORED_QUESTION = auto()
    IGNORED_RESPONSE = auto()
    RETYPED_QUESTION = auto()
    RETYPED_RESPONSE = auto()
    LOST_ROW = auto()
    MASK = auto()  # under another tool's key
    WEIGHT = auto()  # under another tool's key
    LOSS_SCALE = auto()
    ZERO_LOSS_SCALE = auto()
    REASONING = auto()
    MASKED_END = auto()
    END_MASKED_BY_READER = auto()


# What was seen, and whether it is in the last round of its dialogue -> the first example.
_Observations = dict[tuple[_Seen, bool], str]


def other_encoding(job: JobFacts) -> Evidence:
    evidence = _find(job, _Seen.OTHER_ENCODING)
    if isinstance(evidence, str) and job.outputs.folder and not job.had_on('dataset-reader'):
        return Possibly(f'{evidence} Such a file usually stops the job, so check the text of any model that it saved.')
    return evidence


def ignored_column(job: JobFacts) -> Evidence:
    if job['disable_auto_column_mapping']:
        return _find(job, _Seen.SHIFTED_COLUMNS)
    if _learns_responses(job):
        return _find(job, _Seen.SHIFTED_COLUMNS, _Seen.IGNORED_RESPONSE, _Seen.IGNORED_QUESTION)
    return _find(job, _Seen.SHIFTED_COLUMNS, _Seen.IGNORED_QUESTION)


def retyped_text(job: JobFacts) -> Evidence:
    if _learns_responses(job):
        return _find(job, _Seen.RETYPED_RESPONSE, _Seen.RETYPED_QUESTION)
    return _find(job, _Seen.RETYPED_QUESTION)


def lost_row(job: JobFacts) -> Evidence:
    return _find(job, _Seen.LOST_ROW)


def ignored_mask(job: JobFacts) -> Evidence:
    if job['rlhf_type'] is None and not _has_binary_weights(job):
        return _find_in_responses(job, _Seen.MASK, _Seen.WEIGHT)
    return _find_in_responses(job, _Seen.MASK)


def ignored_weight(job: JobFacts) -> Evidence:
    if job['rlhf_type']:
        return None
    evidence = None
    if _has_binary_weights(job):
        evidence = _find_in_responses(job, _Seen.LOSS_SCALE, _Seen.WEIGHT)
    if evidence:
        return evidence
    evidence = _find_in_responses(job, _Seen.ZERO_LOSS_SCALE, _Seen.LOSS_SCALE)
    if evidence and job.releases.within(_DROPS_LOSS_SCALE):
        return evidence
    return None


def dropped_reasoning(job: JobFacts) -> Evidence:
    return _find_in_responses(job, _Seen.REASONING)


def masked_last_response(job: JobFacts) -> Evidence:
    if job.had_on('dataset-reader'):  # The reader turns other tools' masks into `"loss": false`.
        return _find_in_responses(job, _Seen.MASKED_END, _Seen.END_MASKED_BY_READER)
    return _find_in_responses(job, _Seen.MASKED_END)


def template_takes_reasoning(job: JobFacts) -> bool:
    """Tell whether the job's template has a place for reasoning. A template that is not described counts as one."""
    prefixes = dict(_THINKING_PREFIX.findall(str(job['template_meta'])))
    if len(prefixes) < 2 or job['template_backend'] == 'jinja':
        return True
    return _has_think_block(prefixes['thinking_prefix'], prefixes['non_thinking_prefix'])


@lru_cache(maxsize=64)
def _has_think_block(thinking_repr: str, non_thinking_repr: str) -> bool:
    template_meta = SimpleNamespace(
        thinking_prefix=ast.literal_eval(thinking_repr), non_thinking_prefix=ast.literal_eval(non_thinking_repr)
    )
    return reasoning.think_block(template_meta) is not None


def _learns_responses(job: JobFacts) -> bool:
    """Tell whether the job's loss is taken on the tokens of the dataset's responses."""
    return job['rlhf_type'] not in ROLLOUT_METHODS and job['task_type'] in (None, 'causal_lm')


def _has_binary_weights(job: JobFacts) -> bool:
    if job['is_binary_loss_scale'] is not None:
        return bool(job['is_binary_loss_scale'])
    return _BINARY_LOSS_SCALES.issuperset(str(job['loss_scale'] or 'default').split('+'))


def _find_in_responses(job: JobFacts, *kinds: _Seen) -> Evidence:
    """Like `_find`, but only for the responses that the job trains on."""
    if not _learns_responses(job):
        return None
    return _find(job, *kinds, only_last_round='last_round' in str(job['loss_scale']))


def _find(job: JobFacts, *kinds: _Seen, only_last_round: bool = False) -> Evidence:
    """Return the first example of one of these kinds in the job's training files."""
    renames = tuple((job['columns'] or {}).items())
    wanted = [(kind, True) for kind in kinds]
    if not only_last_round:
        wanted += [(kind, False) for kind in kinds]

    for file in job_datasets.local_files(job.flags, 'dataset'):
        observations = _examine(file, renames)
        for key in wanted:
            if key in observations:
                return _with_doubts(job, file, f'In {file.path!s:.300}, {observations[key]}.')
    return None


def _with_doubts(job: JobFacts, file: LocalFile, evidence: str) -> str | Possibly:
    """Weaken the evidence if the job may not have read these rows in upstream's default way."""
    if job['external_plugins'] or job['custom_register_path'] or job['custom_dataset_info']:
        return Possibly(f'{evidence} The job is affected unless it registers its own preprocessor for that file.')
    if job.outputs.folder:
        flags_file = job.outputs.folder / 'args.json'
        if flags_file.exists() and file.modified > flags_file.stat().st_mtime:
            return Possibly(f'{evidence} That file is newer than the run, so the run may have read other rows.')
    return evidence


@lru_cache(maxsize=4096)  # Many runs share their data, and each declaration asks about the same files.
def _examine(file: LocalFile, renames: tuple[tuple[str, str], ...]) -> _Observations:
    if file.path.suffix not in file_sample.SUFFIXES:
        return {}
    try:
        sample = file_sample.read(file.path)
    except OSError:
        return {}
    if not sample.is_utf8:
        return {(_Seen.OTHER_ENCODING, True): 'the text is not UTF-8'}
    if sample.has_extra_cell:  # pandas then takes the first column for an index.
        return {(_Seen.SHIFTED_COLUMNS, True): 'the rows have more cells than the header, which shifts the columns'}

    columns = upstream_columns.of_rows(sample.rows, dict(renames))
    if columns.messages:
        return _examine_dialogues(sample.rows, columns)

    is_table = file.path.suffix == '.csv'
    descriptions = {
        _Seen.IGNORED_QUESTION: columns.describe_ignored(upstream_columns.QUESTION),
        _Seen.IGNORED_RESPONSE: columns.describe_ignored(upstream_columns.RESPONSE),
        _Seen.RETYPED_QUESTION: columns.describe_retyped(upstream_columns.QUESTION, sample.rows, is_table),
        _Seen.RETYPED_RESPONSE: columns.describe_retyped(upstream_columns.RESPONSE, sample.rows, is_table),
    }
    return {(kind, True): description for kind, description in descriptions.items() if description}


def _examine_dialogues(rows: list[Row], columns: upstream_columns.UpstreamColumns) -> _Observations:
    observations: _Observations = {}
    for number, row in enumerate(rows, start=1):
        messages = row.get(columns.messages)
        if messages is None and upstream_columns.has_text(row):
            observations.setdefault((_Seen.LOST_ROW, True), f'row {number} has another format than the other rows')
        if not isinstance(messages, list):
            continue
        if messages and row.get('chosen') and message_formats.role_of(messages[-1]) == 'user':
            observations.setdefault((_Seen.IGNORED_RESPONSE, True), "the column 'chosen' is not read as a response")

        for index, message in enumerate(messages):
            if not isinstance(message, dict) or _is_plain(message):
                continue
            is_last_round = 'user' not in map(message_formats.role_of, messages[index + 1 :])
            for kind, description in _examine_message(message, is_last=index + 1 == len(messages)).items():
                observations.setdefault((kind, is_last_round), f'a message in row {number} has {description}')
    return observations


def _is_plain(message: Row) -> bool:
    """Tell whether a message has only a known role and a text, as nearly every message does."""
    if len(message) != 2:
        return False
    if 'from' in message:
        return message['from'] in _UPSTREAM_ROLES and isinstance(message.get('value'), str)
    return message.get('role') in _UPSTREAM_ROLES and isinstance(message.get('content'), str)


def _examine_message(message: Row, is_last: bool) -> dict[_Seen, str]:
    """Compare a message as it is written, which is what upstream gets, with the reader's translation of it."""
    seen = {}
    role = message_formats.role_of(message)
    written_role = message.get('from') or message.get('role')
    if role in _STANDARD_ROLES and written_role not in _UPSTREAM_ROLES:
        seen[_Seen.LOST_ROW] = f'the role {written_role!r:.40}'
    if message.get('function_call'):
        seen[_Seen.LOST_ROW] = 'a function_call'

    content = message.get('value', message.get('content'))
    if upstream_columns.is_number(content):
        kind = _Seen.RETYPED_RESPONSE if role == 'assistant' else _Seen.RETYPED_QUESTION
        seen[kind] = f'the number {content!r:.40} as its content'
    if role not in ('assistant', 'tool_call'):
        return seen

    translated = []
    with contextlib.suppress(UnusableRow, ValueError, LookupError, TypeError):  # The reader drops such a row too.
        translated = message_formats.translate_message(message, lambda left_out: None)
    for part in translated:
        seen.update(_examine_part(part, message))
    if is_last and message.get('loss') in (False, 0):
        seen[_Seen.MASKED_END] = '"loss": false, and is the last response'
    elif is_last and translated and translated[-1].get('loss') is False:
        seen[_Seen.END_MASKED_BY_READER] = 'a mask, and is the last response'
    return seen


def _examine_part(part: Row, message: Row) -> dict[_Seen, str]:
    """Look at one of the messages that the reader has made of a response."""
    if message.get('loss') in (False, 0):  # Upstream masks this response too.
        return {}
    if part.get('loss') is False:
        return {_Seen.MASK: 'a mask under another key than "loss"'}

    seen = {}
    weight = part.get('loss_scale')
    if weight == 0:
        seen[_Seen.ZERO_LOSS_SCALE] = 'a loss_scale of 0'
    elif weight not in (None, 1):
        kind = _Seen.WEIGHT if message.get('loss_scale') is None else _Seen.LOSS_SCALE
        seen[kind] = f'the weight {weight!r:.40}'
    has_think_block = str(part.get('content')).lstrip().startswith('<think>')
    if part.get(message_formats.REASONING) and not has_think_block:
        seen[_Seen.REASONING] = 'reasoning outside its content'
    return seen
