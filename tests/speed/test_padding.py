"""The limit that balancing logs includes the padding that upstream's collator adds."""

import re

import pytest

from tests.harness import datasets
from tests.harness.probes import count_as_upstream
from tests.harness.training import BALANCED, train

BLOCKWISE = {'fp8_recipe': 'blockwise'}  # upstream then pads to a multiple of 128, with or without --fp8_format


def print_the_collated_sizes():
    """A setup for `train`. Each micro-batch prints its number of tokens, padding included."""
    from swift.template import Template

    collate = Template.data_collator

    def printing(self, batch, **options):
        collated = collate(self, batch, **options)
        print(f'Collated {collated["input_ids"].numel()} tokens', flush=True)
        return collated

    count_as_upstream(__file__)
    Template.data_collator = printing


@pytest.mark.parametrize(
    'changes',
    [
        pytest.param({**BLOCKWISE, 'padding_free': False}, id='padded'),
        pytest.param({**BLOCKWISE, 'padding_free': True}, id='padding-free', marks=pytest.mark.long),
        pytest.param({'padding_free': False}, id='control', marks=pytest.mark.long),
    ],
)
def test_no_micro_batch_exceeds_the_logged_limit(sft, tmp_path, changes):
    rows = datasets.with_ragged_answers(datasets.chat_rows(32))
    flags = {**sft, **changes, 'global_batch_size': 16, 'micro_batch_size': 2, 'train_iters': 2}
    flags['dataset'] = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    env = {**BALANCED, 'SWIFT_GUARD_BALANCE_TOKENS': 500}
    output = train(flags, tmp_path / 'out', print_the_collated_sizes, env=env).job.succeeded().output
    assert 'in micro-batches of up to 500 tokens' in output
    sizes = [int(size) for size in re.findall(r'Collated (\d+) tokens', output)]
    assert 250 < max(sizes) <= 500
