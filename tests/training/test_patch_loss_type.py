"""DPO and KTO train with the loss that --loss_type names, and refuse unknown names."""

import math

import pytest

from swift_guard.training.patch_loss_type import DPO_LOSSES
from tests.harness import datasets, long
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import LEAN, PRECOMPUTED, argv, train, without

OFF = without('loss-type')
LAYOUTS = {
    'one-rank': {},
    'tp2': {'tensor_model_parallel_size': 2},
    'pp2': {'pipeline_model_parallel_size': 2},
    'cp2': {'context_parallel_size': 2},
}
# These types use more than the four summed log-probabilities. `make test-long` runs every type in every layout.
QUICK = {('ipo', 'cp2'), ('sft', 'cp2'), ('bco_pair', 'pp2'), ('aot', 'tp2'), ('robust', 'one-rank')}


@pytest.fixture
def job(dpo):
    """Return a DPO job whose rewards grow large enough for the loss types to give different results."""
    return {**dpo, 'train_iters': 3, 'lr': 2e-3, 'adam_eps': 1e-3, 'beta': 0.5, 'label_smoothing': 0.1}


def test_the_type_is_not_ignored(dpo, tmp_path):
    flags = {**dpo, 'loss_type': 'hinge', 'train_iters': 1}
    assert train(flags, tmp_path / 'unpatched', env=OFF).losses == pytest.approx([math.log(2)])
    assert train(flags, tmp_path / 'patched').losses == [1]
    assert 'loss-type' in flagged(tmp_path / 'unpatched')
    assert 'loss-type' not in flagged(tmp_path / 'patched')


@pytest.mark.parametrize(
    'kind, layout',
    [
        pytest.param(kind, layout, marks=() if (kind, layout) in QUICK else pytest.mark.long)
        for kind in DPO_LOSSES
        for layout in LAYOUTS
    ],
)
def test_each_dpo_loss(job, tmp_path, kind, layout):
    flags = {**job, 'loss_type': kind}
    run = train({**flags, **LAYOUTS[layout]}, tmp_path, ranks=2 if LAYOUTS[layout] else 1)
    assert_matches(run, reference_history(flags))


def test_lengths_are_counted_in_padded_batches_and_with_both_options(job, tmp_path):
    flags = {**job, 'loss_type': 'ipo'}
    run = train({**flags, **LAYOUTS['cp2'], 'padding_free': False}, tmp_path, ranks=2, env={**LEAN, **PRECOMPUTED})
    assert_matches(run, reference_history(flags))


def test_the_mean_reward_of_bco_spans_the_data_parallel_ranks(job, tmp_path):
    flags = {**job, 'loss_type': 'bco_pair'}
    assert_matches(train({**flags, 'micro_batch_size': 1}, tmp_path, ranks=2), reference_history(flags))


def keep_the_mismatched_responses():
    """Keep the dataset's own mismatched responses. Upstream would shuffle the samples and pair them itself."""
    from swift.pipelines.train import kto

    kto._get_kl_dataset = lambda dataset, *others: dataset


@pytest.fixture
def kto(job, tmp_path):
    rows = datasets.chat_rows(4)  # The samples repeat, so that the policy moves away from the reference on them.
    rows = [
        {**row, 'label': index != 1, 'rejected_response': rows[index - 1]['messages'][1]['content']}
        for index, row in enumerate(rows)
    ]
    return {**job, 'rlhf_type': 'kto', 'dataset': datasets.write_jsonl(tmp_path / 'kto.jsonl', rows * 3)}


@pytest.mark.parametrize('layout', ['one-rank', long('tp2'), long('pp2'), long('cp2')])
@pytest.mark.parametrize('kind', ['kto', 'apo_zero_unpaired'])
def test_each_kto_loss(kto, tmp_path, kind, layout):
    flags = {**kto, 'loss_type': kind}
    run = train(
        {**flags, **LAYOUTS[layout]}, tmp_path, keep_the_mismatched_responses, ranks=2 if LAYOUTS[layout] else 1
    )
    assert_matches(run, reference_history(flags))
    assert (run.metric('kl')[-1] > 0) == (kind == 'kto')


def error_messages(flags, changes):
    from swift.megatron.arguments import MegatronRLHFArguments
    from swift.utils import parse_args

    from swift_guard import SwiftGuardError

    messages = []
    for change in changes:
        with pytest.raises(SwiftGuardError) as caught:
            parse_args(MegatronRLHFArguments, argv({**flags, **change}))
        messages.append(str(caught.value))
    return messages


def test_unknown_names_are_refused(kto, tmp_path):
    assert 'UnboundLocalError' in train({**kto, 'loss_type': 'ipo'}, tmp_path / 'unpatched', env=OFF).job.errors[0]
    cases = {
        "KTO has no --loss_type 'ipo'.": {'loss_type': 'ipo'},
        "DPO has no --loss_type 'hing'. Did you mean hinge?": {'rlhf_type': 'dpo', 'loss_type': 'hing'},
        "DPO has no --loss_type 'kto_pair'.": {'rlhf_type': 'dpo', 'loss_type': 'kto_pair'},
        "DPO has no --f_divergence_type 'forward_kl'.": {'rlhf_type': 'dpo', 'f_divergence_type': 'forward_kl'},
    }
    messages = in_process(error_messages, {**kto, 'output_dir': tmp_path}, list(cases.values()))
    for expected_start, message in zip(cases, messages, strict=True):
        assert message.startswith(expected_start)


def supply_a_loss():
    from swift.megatron.trainers.dpo_trainer import DummyDPOTrainer

    DummyDPOTrainer.dpo_loss = lambda self, good, bad, *reference: (0 * good + 7, good.detach(), bad.detach())


def test_a_plugins_own_loss_keeps_working(dpo, tmp_path):
    assert train({**dpo, 'loss_type': 'mine', 'train_iters': 1}, tmp_path, supply_a_loss).losses == [7]
    assert 'loss-type' not in flagged(tmp_path)
    assert 'reference-model' not in flagged(tmp_path)
