from functools import partial
from types import SimpleNamespace

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.datasets import encoding_shortcuts, findings, options
from swift_guard.datasets.tokens import scope
from swift_guard.log import warn_once
from swift_guard.patching import Patch, swapped
from swift_guard.upstream import PIPELINE, Arguments, Dataset, Original, Pipeline, T, swift

PATCH = Patch(
    group='speed',
    fault='Every row is tokenised for its length and again at each fetch. Rows that fail are dropped with no line '
    'number, and rows with nothing to learn are trained on.',
    retire_when='ms-swift keeps the tokens, and lists what it drops.',
    contract={
        '_post_process_datasets': 'The function returns a subclass of `LazyLLMDataset`, which does not call the '
        "template again. The patch steps aside for a plugin's template."
    },
    stops_job='No training row is usable. With `--strict true`, any row is refused.',
    changes_numbers='Rows without a supervised token are dropped.',
    tuned_by=(settings.STORE_TOKENS,),
    fault_in={PIPELINE: '_encode_dataset'},
    swaps={
        PIPELINE: '_encode_dataset',
        'swift.pipelines.train.sft': 'LazyLLMDataset',
        'swift.template:Template': 'model _tokenize _add_dynamic_eos _split_special_tokens',
        'swift.template.base': 'deepcopy',
        'swift.template.template_inputs': 'deepcopy',
        'transformers:PreTrainedTokenizerBase': 'encode?',
    },
    needs={
        PIPELINE: '_save_val_dataset',
        'swift.dataset': 'LazyLLMDataset',
        'swift.template:Template': '_agent_template special_tokens',
        'datasets': 'Json List',
        'datasets:Dataset': '_indices',
    },
)


@PATCH.wraps('swift.arguments.base_args.base_args:BaseArguments._init_lazy_tokenize')
def note_the_default(original: Original[None], self: Arguments) -> None:
    if self.lazy_tokenize is None:
        options.note_default(self, 'lazy_tokenize')
    original(self)


def _applies(pipeline: Pipeline) -> bool:
    if not scope.flags_allow_storing(pipeline.args):
        return False
    file = scope.untrusted_file(pipeline.template, pipeline.args)
    if not file:
        return True
    if is_rank_zero():
        warn_once(
            f'Rows are tokenised at each fetch, as in stock ms-swift, because the template runs code from {file}. '
            f'If a row always gives the same tokens, {settings.STORE_TOKENS.name}=always is faster.'
        )
    return False


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def keep_the_tokens(original: Original[T], self: Pipeline) -> T:
    if not _applies(self):
        return original(self)
    token, encode = options.places_wanted.set(True), partial(_encode, self, self._encode_dataset)
    try:
        with findings.listed_in(self.args.output_dir), swapped(self, _encode_dataset=encode):
            return original(self)
    finally:
        options.places_wanted.reset(token)


def _encode(
    pipeline: Pipeline, usual: Original[list[Dataset]], train: Dataset, validation: Dataset, pre_process: bool = True
) -> list[Dataset]:
    from swift_guard.datasets.tokens import tokenising

    args, template = pipeline.args, pipeline.template
    if not pre_process or not all(each is None or tokenising.is_plain(each) for each in (train, validation)):
        return usual(*map(tokenising.without_places, (train, validation)), pre_process)
    pipeline._save_val_dataset(tokenising.without_places(validation))
    reuse = args.load_from_cache_file or options.is_default(args, 'load_from_cache_file')

    def encode(dataset: Dataset, needed: bool) -> Dataset:
        if dataset is None or not len(dataset):
            return None
        result, found = tokenising.tokenised(dataset, template, args, encoding_shortcuts.taken, reuse=reuse)
        if needed and (not len(result) or len(found.dropped) == len(dataset)):
            raise found.nothing_left('The training data')
        found.announce(args.strict)
        return result if len(result) else None

    with swapped(template, model=None):
        generates = getattr(args, 'predict_with_generate', False)
        train = encode(train, needed=not args.cached_dataset)
        return [train, tokenising.without_places(validation) if generates else encode(validation, needed=False)]


@PATCH.wraps(f'{PIPELINE}._post_process_datasets')
def fetch_the_stored_tokens(original: Original[T], self: Pipeline, datasets: list[Dataset]) -> T:
    if not _applies(self):
        return original(self, datasets)

    from swift_guard.datasets.tokens.stored_tokens import StoredTokens

    with swapped(swift.pipelines.train.sft, LazyLLMDataset=partial(StoredTokens, template=self.template)):
        return original(self, datasets)


@PATCH.wraps(f'{PIPELINE}._stat_dataset')
def read_the_lengths_at_once(original: Original[T], dataset: Dataset) -> T:
    """Upstream iterates over the column, which `datasets` does row by row."""
    from swift_guard.datasets.tokens.tokenising import longest_of_each_row

    lengths = longest_of_each_row(getattr(dataset, 'dataset', None))
    return original(dataset if lengths is None else SimpleNamespace(packed_length=lengths))
