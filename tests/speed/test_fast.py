"""With SWIFT_GUARD_FAST=1, a job trains as it does without, and its log says which speed options act."""

import itertools
import re

import pytest

from tests.harness import datasets
from tests.harness.methods import method_job
from tests.harness.training import BALANCED, FAST, LEAN, PRECOMPUTED, RESUMABLE, train

BALANCE = 'SWIFT_GUARD_BALANCE'
LEAN_HEAD = 'SWIFT_GUARD_LEAN_HEAD'
PRECOMPUTE = 'SWIFT_GUARD_PRECOMPUTE_REFERENCE'
SHORT = {'train_iters': 3, 'save_safetensors': False}


def listed(run):
    """Check that the log's one list agrees with swift_guard.json. Return the options that are on, and the others."""
    output = run.job.succeeded().output
    (line,) = re.findall(r'\[INFO:swift-guard\] Speed options with SWIFT_GUARD_FAST=1\. (.*)', output)
    options = run.record['speed_options']
    assert line.startswith(f'On: {", ".join(options["on"]) or "none"}. Off: ')
    for variable, reason in options['off'].items():
        assert f'{variable} ({reason})' in line
    assert 'has no effect' not in output
    return options['on'], options['off']


def fast_run_like_the_plain_one(flags, folder, *setups, **job_options):
    """Train with and without SWIFT_GUARD_FAST, check that the results agree, and return the run with it."""
    plain = train(flags, folder / 'plain', *setups, **job_options)
    fast = train(flags, folder / 'fast', *setups, env=FAST, **job_options)
    for metric in ('loss', 'grad_norm'):
        assert fast.metric(metric) == pytest.approx(plain.metric(metric), rel=1e-4)
    assert 'Speed options' not in plain.job.output
    assert 'speed_options' not in plain.record
    return fast


def test_dpo_gets_all_options(dpo, tmp_path):
    run = fast_run_like_the_plain_one({**dpo, **SHORT}, tmp_path)
    on, _ = listed(run)
    assert {BALANCE, LEAN_HEAD, PRECOMPUTE} <= set(on)
    assert 'Steps are balanced' in run.job.output
    assert '12 pairs computed' in run.job.output
    assert run.record['settings'][BALANCE] is True
    assert BALANCE in run.record['implied']
    (ready,) = [event for event in run.timeline if event['event'] == 'ready']
    assert ready['can_share_prefixes'] is True


@pytest.mark.long
def test_sft_has_no_reference_to_precompute(sft, tmp_path):
    on, off = listed(fast_run_like_the_plain_one({**sft, **SHORT}, tmp_path))
    assert {BALANCE, LEAN_HEAD} <= set(on)
    assert off[PRECOMPUTE] == 'only the reference of DPO can be precomputed'


def count_chunked_losses():
    """The rank's result is the number of times that chunked cross-entropy ran."""
    from swift_guard.speed.lean_head import deferred_logits

    compute_losses = deferred_logits.compute_losses
    calls = []
    deferred_logits.compute_losses = lambda *args: calls.append(1) or compute_losses(*args)
    return lambda: len(calls)


@pytest.mark.long
def test_pre_training_gets_chunked_cross_entropy_only_on_request(sft, tmp_path):
    flags = method_job('pt', sft, tmp_path)
    implied = train(flags, tmp_path / 'implied', count_chunked_losses, env=FAST)
    assert listed(implied)[1][LEAN_HEAD].startswith('every token is supervised')
    assert implied.job.results == [0]
    requested = train(flags, tmp_path / 'requested', count_chunked_losses, env={**FAST, **LEAN})
    assert LEAN_HEAD in listed(requested)[0]
    assert requested.job.results[0] > 0


@pytest.mark.long
def test_a_reason_that_only_the_last_stage_knows_is_in_the_list(sft, tmp_path):
    lora = {'tuner_type': 'lora', 'merge_lora': False, 'modules_to_save': 'output_layer'}
    flags = {**sft, **SHORT, **lora, 'pipeline_model_parallel_size': 2}
    run = train(flags, tmp_path, ranks=2, env=FAST)
    assert listed(run)[1][LEAN_HEAD].startswith('the output layer has an adapter')
    assert 'leaves SWIFT_GUARD_LEAN_HEAD off' not in run.job.output


@pytest.mark.long
@pytest.mark.parametrize(
    'changes, options_off',
    [({'streaming': True}, {BALANCE, PRECOMPUTE}), ({'packing': True, 'micro_batch_size': 1}, {BALANCE})],
    ids=['stream', 'packing'],
)
def test_dpo_with_data_that_cannot_be_balanced(dpo, tmp_path, changes, options_off):
    _, off = listed(fast_run_like_the_plain_one({**dpo, **SHORT, **changes}, tmp_path))
    assert set(off) & {BALANCE, LEAN_HEAD, PRECOMPUTE} == options_off


@pytest.mark.long
def test_a_reward_model(sft, tmp_path):
    _, off = listed(fast_run_like_the_plain_one(method_job('rm', sft, tmp_path), tmp_path))
    assert {BALANCE, LEAN_HEAD, PRECOMPUTE} <= set(off)


def encode_differently_each_time():
    """Act as a plugin that changes a prompt token whenever a pair is encoded."""
    from swift.template import Template

    encode = Template.encode
    counter = itertools.count()

    def changing_encode(self, *args, **kwargs):
        sample = encode(self, *args, **kwargs)
        sample['chosen_input_ids'][1] = 10 + next(counter) % 97
        return sample

    Template.encode = changing_encode


@pytest.mark.long
def test_a_changing_template_stops_only_a_job_that_asks_for_precomputing(dpo, tmp_path):
    flags = {**dpo, **SHORT}
    run = fast_run_like_the_plain_one(flags, tmp_path, encode_differently_each_time)
    assert listed(run)[1][PRECOMPUTE].startswith('some pairs are encoded at each fetch')
    stopped = train(flags, tmp_path / 'stopped', encode_differently_each_time, env={**FAST, **PRECOMPUTED})
    assert f'set {PRECOMPUTE}=0 and start the job again' in stopped.job.errors[0]


def ramp_the_batch_through_a_helper():
    """Register a callback whose own code does not mention the number of micro-batches."""
    from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map

    def double_the_batch(args):
        args.global_batch_size *= 2
        args.num_microbatches *= 2

    class Ramp(MegatronCallback):
        def on_step_begin(self):
            if self.state.iteration == 1:
                double_the_batch(self.args)

    megatron_callbacks_map['ramp'] = Ramp


@pytest.mark.long
def test_a_callback_stops_only_a_job_that_asks_for_balancing(dpo, tmp_path):
    flags = {**dpo, **SHORT, 'callbacks': 'ramp'}
    _, off = listed(fast_run_like_the_plain_one(flags, tmp_path, ramp_the_batch_through_a_helper))
    assert 'runs between steps' in off[BALANCE]
    assert 'runs between steps' in off[PRECOMPUTE]
    stopped = train(flags, tmp_path / 'stopped', ramp_the_batch_through_a_helper, env={**FAST, **BALANCED})
    assert f'set {BALANCE}=0 and start the job again' in stopped.job.errors[0]


@pytest.mark.long
@pytest.mark.parametrize('train_iters, is_precomputed', [(1, False), (2, True)])
def test_a_lazy_job_precomputes_only_if_it_trains_for_an_epoch(dpo, tiny, tmp_path, train_iters, is_precomputed):
    """Upstream tokenises lazily for a multimodal model. The row that is too long gets no stored tokens."""
    rows = datasets.preference_rows(8)
    rows[0]['rejected_response'] *= 300
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    flags = {**dpo, **SHORT, **tiny('qwen3_5_moe'), 'dataset': dataset, 'train_iters': train_iters}
    run = train(flags, tmp_path / 'run', env=FAST)
    on, off = listed(run)
    assert (PRECOMPUTE in on) == is_precomputed
    assert ('pairs computed' in run.job.output) == is_precomputed
    assert is_precomputed or 'shorter than an epoch' in off[PRECOMPUTE]


@pytest.mark.long
def test_media_files_are_not_opened_in_advance_for_balancing(vision_sft, tmp_path):
    rows = [*datasets.image_rows(4, tmp_path), *datasets.chat_rows(4)]
    flags = {**vision_sft, **SHORT, 'train_iters': 1, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}
    env = {**FAST, 'SWIFT_GUARD_STORE_TOKENS': 'always'}  # the tiny model's template comes from a plugin
    _, off = listed(train(flags, tmp_path / 'implied', env=env))
    assert off[BALANCE].startswith('the lengths of samples with media are not known')
    on, _ = listed(train(flags, tmp_path / 'requested', env={**env, **BALANCED}))
    assert BALANCE in on


@pytest.mark.long
def test_an_automatic_resume_may_turn_it_on(dpo, tmp_path):
    flags = {**dpo, **SHORT, **RESUMABLE, 'save_steps': 1}
    automatic = {'SWIFT_GUARD_RESUME': 'auto'}
    plain = train(flags, tmp_path / 'run', env=automatic)
    plain_losses = plain.losses
    for step in (2, 3):
        plain.checkpoint(step).rename(tmp_path / f'gone-{step}')
    resumed = train(flags, tmp_path / 'run', env={**automatic, **FAST})
    assert PRECOMPUTE in listed(resumed)[0]
    assert resumed.losses[3:] == pytest.approx(plain_losses[1:], rel=1e-4)
