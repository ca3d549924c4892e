"""Run upstream's dataset preparation alone, and describe what it made."""

import contextlib
import dataclasses
import itertools
import sys
from collections import Counter
from typing import Any

from swift_guard.data import findings
from swift_guard.errors import SwiftGuardError
from swift_guard.launcher import usage
from swift_guard.preflight import changes, counting
from swift_guard.upstream import Arguments, Dataset, Json, Model, Pipeline, Tokenizer, np, swift, torch

BINS, SAMPLE_TOKENS = 10, 2000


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


def _histogram(dataset: Dataset) -> list[dict[str, int]]:
    known = dataset.data.column('lengths').to_pylist() if 'lengths' in dataset.column_names else []
    if not (lengths := [max(each) if isinstance(each, list) else each for each in known if each]):
        return []
    edges = np.unique(np.linspace(min(lengths), max(lengths) + 1, BINS + 1).astype(int))
    bins = zip(itertools.pairwise(edges.tolist()), np.histogram(lengths, edges)[0].tolist(), strict=True)
    return [{'from': low, 'to': high - 1, 'rows': rows} for (low, high), rows in bins]


def _sample(encoded: Json, tokenizer: Tokenizer) -> dict[str, list[Json]]:
    sample = {}
    for name, prefix in (('a sample', ''), ('a chosen answer', 'chosen_'), ('its rejected answer', 'rejected_')):
        if tokens := encoded.get(f'{prefix}input_ids'):
            pairs = list(zip(tokens, encoded.get(f'{prefix}labels') or itertools.repeat(-100), strict=False))
            runs = itertools.groupby(pairs[:SAMPLE_TOKENS], key=lambda pair: pair[1] != -100)
            sample[name] = [
                {'text': tokenizer.decode([token for token, _ in run if token >= 0]), 'supervised': supervised}
                for supervised, run in runs
            ]
    return sample


def prepare(words: list[str]) -> Json:
    changes.require_compatible(changes.PREPARING)
    with contextlib.redirect_stdout(sys.stderr):
        args = _parse(words)
        pipeline = _pipeline(args)
        args.packing = False  # it has shaped the template by now, and packs are not cached
        with findings.listed_in(args.output_dir) as found:
            train, validation = pipeline._prepare_dataset()
    shown = train or validation
    rows = getattr(shown, 'dataset', shown)
    return {
        'train_rows': len(train or ()),
        'validation_rows': len(validation or ()),
        'validation_rows_in_training': counting.shared_rows(train, validation),
        'tokens': counting.tokens(train),
        'dropped': dict(Counter(finding.reason for finding in found.dropped).most_common()),
        'lengths': _histogram(rows),
        'sample': _sample(shown[0], pipeline.template.tokenizer),
    }
