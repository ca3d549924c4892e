"""Run upstream's dataset preparation alone, and describe what it made."""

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
from swift_guard.preflight import changes, counting, survey
from swift_guard.upstream import IGNORE_INDEX, Arguments, Dataset, Json, Model, Pipeline, Tokenizer, np, swift, torch

BINS, SAMPLE_TOKENS = 10, 2000
NAMED_ROWS = 20  # the dropped rows that are shown one by one; --output_dir gets them all


def arguments_class() -> type:
    fields: list[Any] = [
        ('rlhf_type', str, None),
        ('output_dir', str, None),
        ('group_by_length', bool, False),
        ('load_args', bool, False),  # as in `megatron sft`
    ]
    return dataclasses.make_dataclass('Arguments', fields, bases=(swift.arguments.BaseArguments,))


def _parse(words: list[str]) -> Arguments:
    """Flags that only the trainer knows are checked and then left out."""
    from swift.cli import main as launcher

    words = usage.expanded(words, launcher.parse_yaml_args)
    known = usage.known_flags('rlhf')
    if mistakes := usage.mistakes(words, known):
        raise SwiftGuardError(' '.join(mistakes))
    arguments = arguments_class()
    for_the_trainer = known - {field.name for field in dataclasses.fields(arguments)}
    kept, skipping, given = [], False, set()
    for word in words:
        if name := usage.flag_name(word):
            skipping = name in for_the_trainer
            given.add(name)
        kept += [] if skipping else [word]
    if not {'model', 'dataset'} <= given:
        raise SwiftGuardError('Name the model and the data: swift-guard data --model MODEL --dataset FILE ...')
    preference_defaults = ['--loss_scale', 'last_round'] if 'rlhf_type' in given else []
    args = swift.utils.parse_args(arguments, [*preference_defaults, *kept])[0]
    if args.rlhf_type not in (None, 'dpo') or args.streaming:
        raise SwiftGuardError('Only SFT, pre-training and DPO data that is not streamed can be prepared ahead.')
    return args


def load_processor(args: Arguments) -> tuple[Model, Tokenizer]:
    """And a model without weights, if the template needs one."""
    template_class = args.template_meta.template_cls
    needs_a_model = args.model_meta.is_multimodal and template_class and template_class.use_model
    with torch.device('meta'):
        options = {'return_dummy_model': True} if needs_a_model else {'load_model': False}
        return args.get_model_processor(**options, download_model=False)


def _pipeline(args: Arguments) -> Pipeline:
    pipeline = swift.pipelines.SwiftSft.__new__(swift.pipelines.SwiftSft)  # its own constructor loads the weights
    pipeline.args, pipeline.train_msg = args, {}
    pipeline.model, pipeline.processor = load_processor(args)
    pipeline._prepare_template()
    pipeline.template.set_mode('rlhf' if args.rlhf_type else 'train')
    pipeline._save_val_dataset = pipeline._show_dataset = lambda *_: None
    return pipeline


def _stored_lengths(dataset: Dataset) -> list[int]:
    """Return the length of the longest sequence of each row that has its lengths stored."""
    rows = getattr(dataset, 'dataset', dataset)
    known = rows.data.column('lengths').to_pylist() if 'lengths' in rows.column_names else []
    return [max(each) if isinstance(each, list) else each for each in known if each]


def _histogram(lengths: list[int]) -> list[dict[str, int]]:
    if not lengths:
        return []
    edges = np.unique(np.linspace(min(lengths), max(lengths) + 1, BINS + 1).astype(int))
    bins = zip(itertools.pairwise(edges.tolist()), np.histogram(lengths, edges)[0].tolist(), strict=True)
    return [{'from': low, 'to': high - 1, 'rows': rows} for (low, high), rows in bins]


def _sample(encoded: Json, tokenizer: Tokenizer) -> dict[str, list[Json]]:
    sample = {}
    for name, prefix in (('a sample', ''), ('a chosen answer', 'chosen_'), ('its rejected answer', 'rejected_')):
        if tokens := encoded.get(f'{prefix}input_ids'):
            pairs = list(zip(tokens, encoded.get(f'{prefix}labels') or itertools.repeat(IGNORE_INDEX), strict=False))
            runs = itertools.groupby(pairs[:SAMPLE_TOKENS], key=lambda pair: pair[1] != IGNORE_INDEX)
            sample[name] = [
                {'text': tokenizer.decode([token for token, _ in run if token >= 0]), 'supervised': supervised}
                for supervised, run in runs
            ]
    return sample


def _describe_encoded(train: Dataset, validation: Dataset, tokenizer: Tokenizer) -> Json:
    """Describe datasets from which preparation has removed the rows that fail."""
    shown = train or validation
    return {
        'train_rows': len(train or ()),
        'validation_rows': len(validation or ()),
        'replaced_rows': 0,
        'unchecked_rows': 0,
        'tokens': counting.tokens(train),
        'lengths': _histogram(_stored_lengths(shown)),
        'sample': _sample(shown[0], tokenizer),
    }


def _list_what_upstream_dropped(prepared: list[Dataset], pipeline: Pipeline, found: findings.Findings) -> None:
    """Find the rows that upstream's own encoding has dropped. It runs where tokens are not stored, and lists none."""
    args = pipeline.args
    tables = [getattr(dataset, 'dataset', dataset) for dataset in prepared if dataset]
    if args.truncation_strategy == 'split' or any(TOKENS in table.column_names for table in tables):
        return
    by_the_reader = list(found.dropped)
    token = options.places_wanted.set(True)
    try:
        loaded = args.load_dataset()
    finally:
        options.places_wanted.reset(token)
    found.dropped = by_the_reader  # loading again has repeated them
    for rows, kept in zip(loaded, prepared, strict=True):
        if rows and len(rows) != len(kept or ()):
            found.add_unlisted(survey.of(rows, pipeline.template, args.dataset_num_proc or 1).failed)


def _estimated_tokens(seen: survey.Survey) -> Json:
    """Count the tokens. A row with a URL is taken to be as long as the other rows' average."""
    scale = 1 + seen.unchecked / max(1, len(seen.lengths))
    return {
        'total': round(seen.tokens * scale),
        'supervised': round(seen.supervised * scale),
        'exact': not seen.unchecked,
    }


def _describe_lazy(train: Dataset, validation: Dataset, pipeline: Pipeline, found: findings.Findings) -> Json:
    """Describe datasets whose rows the job encodes as it fetches them. Add the rows that fail to `found`."""
    args = pipeline.args
    template = pipeline.template
    surveys = []
    for dataset in (train, validation):
        seen = survey.of(dataset.dataset, template, args.dataset_num_proc or 1) if dataset else survey.Survey()
        if args.strict and seen.failed:
            raise findings.refusal(seen.failed[0])
        found.add_unlisted(seen.failed)
        surveys.append(seen)
    of_train, of_validation = surveys
    if train and len(of_train.failed) == len(train):
        raise findings.Findings().nothing_left('The training data')

    shown = train or validation
    of_shown = of_train if train else of_validation
    sample = {}
    if of_shown.first_encoded is not None:
        sample = _sample(survey.encode(template, shown.dataset[of_shown.first_encoded]), template.tokenizer)
    return {
        'train_rows': len(train or ()) - len(of_train.failed),
        'validation_rows': len(validation or ()) - len(of_validation.failed),
        'replaced_rows': len(of_train.failed) + len(of_validation.failed),
        'unchecked_rows': of_train.unchecked + of_validation.unchecked,
        'tokens': _estimated_tokens(of_train),
        'lengths': _histogram(of_shown.lengths),
        'sample': sample,
    }


def prepare(words: list[str]) -> Json:
    """Prepare the datasets of the job with these flags, and return what `swift-guard data` shows."""
    changes.require_compatible(changes.PREPARING)
    with contextlib.redirect_stdout(sys.stderr):
        args = _parse(words)
        pipeline = _pipeline(args)
        args.packing = False  # it has shaped the template by now, and packs are not cached
        with findings.listed_in(args.output_dir) as found:
            train, validation = pipeline._prepare_dataset()
            if args.lazy_tokenize:
                overview = _describe_lazy(train, validation, pipeline, found)
            else:
                _list_what_upstream_dropped([train, validation], pipeline, found)
                overview = _describe_encoded(train, validation, pipeline.template.tokenizer)
    first_dropped = sorted(found.dropped, key=lambda each: (each.file, each.row))[:NAMED_ROWS]
    return {
        **overview,
        'validation_rows_in_training': counting.shared_rows(train, validation),
        'dropped': dict(Counter(finding.reason for finding in found.dropped).most_common()),
        'first_dropped_rows': [finding._asdict() for finding in first_dropped],
    }
