"""tokenise-once: tokenise each row once, store the tokens, and list the rows that cannot be trained on.

Upstream: `SwiftSft._encode_dataset` encodes every row, but keeps only its length. `_post_process_datasets` then wraps
the rows in a `LazyLLMDataset`, which encodes a row again each time that it is fetched.

Problem: the same work is repeated in every epoch. A row that fails to encode is dropped without its line number. A row
that has no supervised token is kept, and takes a place in a batch although nothing is learnt from it.

Fix: encode the rows in batches, and store the tokens in the cache (`tokens/`). The lazy dataset returns the stored
tokens. Rows that fail, or that have no supervised token, are dropped and listed with their file and line. The patch
does nothing where a row may not always give the same tokens (`tokens/scope.py`).
"""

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
    fault='Every row is tokenised for its length, and again at each fetch. Rows that fail are dropped without their '
    'line number, and rows that have no supervised token are trained on.',
    retire_when='ms-swift stores the tokens, and lists the rows that it drops.',
    contract={
        '_post_process_datasets': 'The function returns a subclass of `LazyLLMDataset`, which does not call the '
        "template again. The patch stores no tokens for a plugin's template."
    },
    stops_job='No training row is usable. With `--strict true`, one unusable row stops the job.',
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
def record_default_of_lazy_tokenize(original: Original[None], self: Arguments) -> None:
    """Remember whether the user gave `--lazy_tokenize`. Upstream turns it on by itself for multimodal models."""
    if self.lazy_tokenize is None:
        options.record_default(self, 'lazy_tokenize')
    original(self)


def _may_store_tokens(pipeline: Pipeline) -> bool:
    """Tell whether this job's tokens may be stored. Warn if only a user's code prevents it."""
    if not scope.flags_allow_storing(pipeline.args):
        return False
    untrusted_file = scope.untrusted_file(pipeline.template, pipeline.args)
    if not untrusted_file:
        return True
    if is_rank_zero():
        warn_once(
            'Rows are tokenised at each fetch, as in unpatched ms-swift, because the template runs code from '
            f'{untrusted_file}. If that code always gives the same tokens for a row, set '
            f'{settings.STORE_TOKENS.name}=always to tokenise each row only once.'
        )
    return False


@PATCH.wraps(f'{PIPELINE}._prepare_dataset')
def prepare_with_stored_tokens(original: Original[T], self: Pipeline) -> T:
    """Run upstream's preparation with our own encoding stage, and list the dropped rows afterwards."""
    if not _may_store_tokens(self):
        return original(self)

    token = options.keep_line_numbers.set(True)
    encode_datasets = partial(_encode_datasets, self, self._encode_dataset)
    try:
        with findings.collect_problems(self.args.output_dir), swapped(self, _encode_dataset=encode_datasets):
            return original(self)
    finally:
        options.keep_line_numbers.reset(token)


def _encode_datasets(
    pipeline: Pipeline,
    upstream_encode: Original[list[Dataset]],
    train: Dataset,
    validation: Dataset,
    pre_process: bool = True,
) -> list[Dataset]:
    """Return [train, validation] with their lengths and tokens. This replaces upstream's `_encode_dataset`."""
    from swift_guard.datasets.tokens.tokenising import is_plain_table, without_places

    can_store = pre_process and all(dataset is None or is_plain_table(dataset) for dataset in (train, validation))
    if not can_store:
        return upstream_encode(without_places(train), without_places(validation), pre_process)

    args = pipeline.args
    pipeline._save_val_dataset(without_places(validation))
    # Upstream, too, encodes the rows without the template's model.
    with swapped(pipeline.template, model=None):
        # With --cached_dataset, the job has other training rows even if none of these is usable.
        train = _tokenise(pipeline, train, must_have_rows=not args.cached_dataset)
        if getattr(args, 'predict_with_generate', False):  # evaluation then generates from the rows' messages
            validation = without_places(validation)
        else:
            validation = _tokenise(pipeline, validation, must_have_rows=False)
    return [train, validation]


def _tokenise(pipeline: Pipeline, dataset: Dataset, *, must_have_rows: bool) -> Dataset:
    """Tokenise one dataset and report its dropped rows. Return None if no row is left, as upstream does."""
    from swift_guard.datasets.tokens import tokenising

    if dataset is None or len(dataset) == 0:
        return None

    args = pipeline.args
    reuse = args.load_from_cache_file or options.is_default(args, 'load_from_cache_file')
    tokenised, problems = tokenising.tokenise(dataset, pipeline.template, args, encoding_shortcuts.apply, reuse=reuse)

    # Under lazy tokenisation, a row that fails is listed as dropped but stays in the dataset.
    no_usable_row = len(tokenised) == 0 or len(problems.dropped) == len(dataset)
    if must_have_rows and no_usable_row:
        raise problems.no_usable_row_error('The training data')
    problems.report(args.strict)
    if len(tokenised) == 0:
        return None
    return tokenised


@PATCH.wraps(f'{PIPELINE}._post_process_datasets')
def use_stored_tokens(original: Original[T], self: Pipeline, datasets: list[Dataset]) -> T:
    """Make upstream wrap the rows in a lazy dataset that returns their stored tokens."""
    if not _may_store_tokens(self):
        return original(self, datasets)

    from swift_guard.datasets.tokens.stored_tokens import StoredTokens

    with swapped(swift.pipelines.train.sft, LazyLLMDataset=partial(StoredTokens, template=self.template)):
        return original(self, datasets)


@PATCH.wraps(f'{PIPELINE}._stat_dataset')
def read_all_lengths_at_once(original: Original[T], dataset: Dataset) -> T:
    """Give upstream's length statistics a ready list. Upstream iterates over the column, which goes row by row."""
    from swift_guard.datasets.tokens.tokenising import stored_lengths

    lengths = stored_lengths(getattr(dataset, 'dataset', None))
    if lengths is None:
        return original(dataset)
    return original(SimpleNamespace(packed_length=lengths))
