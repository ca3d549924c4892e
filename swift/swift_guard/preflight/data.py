"""`swift-guard data`: run only the dataset preparation of ms-swift, and describe the result.

Preparation fills the dataset cache, so a job with the same flags reuses the result. Start reading at `prepare`.
"""

import contextlib
import dataclasses
import itertools
import sys
from collections import Counter
from typing import Any

from swift_guard.datasets import findings, options
from swift_guard.datasets.tokens.encoder import TOKENS
from swift_guard.errors import SwiftGuardError
from swift_guard.flags import usage
from swift_guard.preflight import changes, counting, trial_encoding
from swift_guard.preflight.trial_encoding import TrialResult
from swift_guard.upstream import IGNORE_INDEX, Arguments, Dataset, Json, Model, Pipeline, Tokenizer, np, swift, torch

HISTOGRAM_BINS = 10
MAX_SHOWN_TOKENS = 2000  # of each sequence of the sample that is shown
MAX_SHOWN_DROPPED_ROWS = 20  # with --output_dir, a file lists all of them

# The keys of the report's `sample`, each with the prefix of its fields in an encoded row.
_SAMPLE_PREFIXES = {'a sample': '', 'a chosen answer': 'chosen_', 'its rejected answer': 'rejected_'}


def prepare(words: list[str]) -> Json:
    """Prepare the datasets of the job with these flags, and return the report that `swift-guard data` shows."""
    changes.require_compatible(changes.PREPARING)
    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the report
        args = _parse_flags(words)
        pipeline = _make_pipeline(args)
        args.packing = False  # the template has already read this flag, and packs are not cached
        with findings.collect_problems(args.output_dir) as row_problems:
            train, validation = pipeline._prepare_dataset()
            if args.lazy_tokenize:
                report = _describe_lazy(train, validation, pipeline, row_problems)
            else:
                _list_rows_that_upstream_dropped([train, validation], pipeline, row_problems)
                report = _describe_encoded(train, validation, pipeline.template.tokenizer)

    dropped_in_order = sorted(row_problems.dropped, key=lambda finding: (finding.file, finding.row))
    dropped_by_reason = Counter(finding.reason for finding in row_problems.dropped)
    return {
        **report,
        'validation_rows_in_training': counting.count_shared_rows(train, validation),
        'dropped': dict(dropped_by_reason.most_common()),
        'first_dropped_rows': [finding._asdict() for finding in dropped_in_order[:MAX_SHOWN_DROPPED_ROWS]],
    }


def arguments_class() -> type:
    """Return a dataclass of the flags that describe the model and the data. It does not import Megatron."""
    fields: list[Any] = [
        ('rlhf_type', str, None),
        ('output_dir', str, None),
        ('group_by_length', bool, False),
        ('load_args', bool, False),  # the default of `megatron sft`
    ]
    return dataclasses.make_dataclass('Arguments', fields, bases=(swift.arguments.BaseArguments,))


def load_processor(args: Arguments) -> tuple[Model, Tokenizer]:
    """Return the model and the processor. The model has no weights, and is None unless the template needs it."""
    template_class = args.template_meta.template_cls
    template_needs_model = args.model_meta.is_multimodal and template_class and template_class.use_model
    with torch.device('meta'):
        if template_needs_model:
            return args.get_model_processor(return_dummy_model=True, download_model=False)
        return args.get_model_processor(load_model=False, download_model=False)


def _parse_flags(words: list[str]) -> Arguments:
    """Parse a job's flags. The flags that only the trainer reads are checked for typos and then ignored."""
    from swift.cli import main as launcher

    words = usage.expand_config_file(words, launcher.parse_yaml_args)
    known_flags = usage.known_flags('rlhf')
    mistakes = usage.describe_unknown_flags(words, known_flags)
    if mistakes:
        raise SwiftGuardError(' '.join(mistakes))

    args_class = arguments_class()
    trainer_flags = known_flags - {field.name for field in dataclasses.fields(args_class)}
    given_flags = set()
    data_words = []
    in_trainer_flag = False  # a flag's values are the words up to the next flag
    for word in words:
        name = usage.flag_name(word)
        if name:
            given_flags.add(name)
            in_trainer_flag = name in trainer_flags
        if not in_trainer_flag:
            data_words.append(word)

    if not {'model', 'dataset'} <= given_flags:
        raise SwiftGuardError(
            'Both --model and --dataset are needed. Run: swift-guard data --model MODEL --dataset FILE ...'
        )
    if 'rlhf_type' in given_flags:
        # This is the default of `megatron rlhf`. It comes first, so that the user's own value overrides it.
        data_words = ['--loss_scale', 'last_round', *data_words]

    args, _ = swift.utils.parse_args(args_class, data_words)
    if args.rlhf_type not in (None, 'dpo') or args.streaming:
        raise SwiftGuardError(
            '`swift-guard data` supports only SFT, pre-training and DPO without --streaming. '
            'Start this job directly, and it will prepare its own data.'
        )
    return args


def _make_pipeline(args: Arguments) -> Pipeline:
    """Return an SFT pipeline of ms-swift that has just enough state to prepare datasets."""
    pipeline = swift.pipelines.SwiftSft.__new__(swift.pipelines.SwiftSft)  # its constructor would load the weights
    pipeline.args = args
    pipeline.train_msg = {}
    pipeline.model, pipeline.processor = load_processor(args)
    pipeline._prepare_template()
    pipeline.template.set_mode('rlhf' if args.rlhf_type else 'train')
    pipeline._save_val_dataset = lambda *_: None
    pipeline._show_dataset = lambda *_: None
    return pipeline


def _list_rows_that_upstream_dropped(
    prepared: list[Dataset], pipeline: Pipeline, row_problems: findings.DatasetProblems
) -> None:
    """Add the rows that ms-swift's own encoding dropped to `row_problems`.

    That encoding runs where tokens are not stored, and it does not say which rows it drops. So the data is loaded
    again, and a dataset that has lost rows is encoded once more to find them.
    """
    args = pipeline.args
    tables = [counting.unwrapped(dataset) for dataset in prepared if dataset]
    if args.truncation_strategy == 'split' or any(TOKENS in table.column_names for table in tables):
        return

    dropped_by_reader = list(row_problems.dropped)
    reset_token = options.keep_line_numbers.set(True)  # so that each row comes with its file and line
    try:
        loaded = args.load_dataset()
    finally:
        options.keep_line_numbers.reset(reset_token)
    row_problems.dropped = dropped_by_reader  # the second load has listed these rows a second time

    for all_rows, remaining_rows in zip(loaded, prepared, strict=True):
        if all_rows and len(all_rows) != _row_count(remaining_rows):
            trial = trial_encoding.encode_all(all_rows, pipeline.template, args.dataset_num_proc or 1)
            row_problems.add_unlisted(trial.failed)


def _describe_encoded(train: Dataset, validation: Dataset, tokenizer: Tokenizer) -> Json:
    """Describe datasets from which preparation has already removed the rows that fail."""
    shown_dataset = train or validation
    return {
        'train_rows': _row_count(train),
        'validation_rows': _row_count(validation),
        'replaced_rows': 0,
        'unchecked_rows': 0,
        'tokens': counting.count_dataset_tokens(train),
        'lengths': _histogram(_stored_lengths(shown_dataset)),
        'sample': _describe_sample(shown_dataset[0], tokenizer),
    }


def _describe_lazy(
    train: Dataset, validation: Dataset, pipeline: Pipeline, row_problems: findings.DatasetProblems
) -> Json:
    """Describe datasets whose rows the job encodes as it fetches them. Add the rows that fail to `row_problems`."""
    train_trial = _try_lazy_rows(train, pipeline, row_problems)
    validation_trial = _try_lazy_rows(validation, pipeline, row_problems)
    if train and len(train_trial.failed) == len(train):
        raise findings.DatasetProblems().no_usable_row_error('The training data')

    shown_dataset = train or validation
    shown_trial = train_trial if train else validation_trial
    sample = {}
    if shown_trial.first_encoded_index is not None:
        template = pipeline.template
        row = shown_dataset.dataset[shown_trial.first_encoded_index]
        sample = _describe_sample(trial_encoding.encode_row(template, row), template.tokenizer)
    return {
        'train_rows': _row_count(train) - len(train_trial.failed),
        'validation_rows': _row_count(validation) - len(validation_trial.failed),
        'replaced_rows': len(train_trial.failed) + len(validation_trial.failed),
        'unchecked_rows': train_trial.unchecked_rows + validation_trial.unchecked_rows,
        'tokens': _estimate_tokens(train_trial),
        'lengths': _histogram(shown_trial.lengths),
        'sample': sample,
    }


def _try_lazy_rows(dataset: Dataset | None, pipeline: Pipeline, row_problems: findings.DatasetProblems) -> TrialResult:
    """Encode every row of a lazy dataset, and list those that fail. With --strict true, raise for the first one."""
    args = pipeline.args
    trial = TrialResult()
    if dataset:
        trial = trial_encoding.encode_all(dataset.dataset, pipeline.template, args.dataset_num_proc or 1)
    if args.strict and trial.failed:
        raise findings.strict_mode_error(trial.failed[0])
    row_problems.add_unlisted(trial.failed)
    return trial


def _row_count(dataset: Dataset | None) -> int:
    return len(dataset) if dataset else 0


def _estimate_tokens(trial: TrialResult) -> Json:
    """Return the `tokens` entry of the report. Rows with media URLs were not encoded, and count as average rows."""
    scale = 1 + trial.unchecked_rows / max(1, len(trial.lengths))
    return {
        'total': round(trial.tokens * scale),
        'supervised': round(trial.supervised_tokens * scale),
        'exact': not trial.unchecked_rows,
    }


def _stored_lengths(dataset: Dataset) -> list[int]:
    """Return the longest sequence length of each row, from the `lengths` column. Skip rows without a value."""
    rows = counting.unwrapped(dataset)
    if 'lengths' not in rows.column_names:
        return []

    lengths = []
    for stored in rows.data.column('lengths').to_pylist():
        if stored:
            lengths.append(max(stored) if isinstance(stored, list) else stored)
    return lengths


def _histogram(lengths: list[int]) -> list[dict[str, int]]:
    """Count the rows in bins of about equal width. A bin includes both `from` and `to`."""
    if not lengths:
        return []
    edges = np.unique(np.linspace(min(lengths), max(lengths) + 1, HISTOGRAM_BINS + 1).astype(int))
    row_counts, _ = np.histogram(lengths, edges)
    bins = zip(itertools.pairwise(edges.tolist()), row_counts.tolist(), strict=True)
    return [{'from': start, 'to': end - 1, 'rows': rows} for (start, end), rows in bins]


def _describe_sample(encoded: Json, tokenizer: Tokenizer) -> dict[str, list[Json]]:
    """Return the `sample` entry of the report: the text of each sequence of one encoded row."""
    sample = {}
    for key, prefix in _SAMPLE_PREFIXES.items():
        token_ids = encoded.get(f'{prefix}input_ids')
        if token_ids:
            labels = encoded.get(f'{prefix}labels') or [IGNORE_INDEX] * len(token_ids)
            sample[key] = _decode_in_pieces(token_ids[:MAX_SHOWN_TOKENS], labels, tokenizer)
    return sample


def _decode_in_pieces(token_ids: list[int], labels: list[int], tokenizer: Tokenizer) -> list[Json]:
    """Decode a sequence, and split its text wherever supervised and unsupervised tokens meet."""
    pieces = []
    labelled_tokens = zip(token_ids, labels, strict=False)
    for supervised, run in itertools.groupby(labelled_tokens, key=lambda pair: pair[1] != IGNORE_INDEX):
        decodable = [token for token, _ in run if token >= 0]  # templates use negative ids as placeholders for media
        pieces.append({'text': tokenizer.decode(decodable), 'supervised': supervised})
    return pieces
