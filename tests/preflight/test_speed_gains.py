"""`plan` models what each speed option gains on the job's data.

Most tests give made-up samples to the model, with the stages of a Qwen3-8B that `plan` has built once.
"""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from swift_guard.preflight import sandbox
from swift_guard.preflight.job import FIRST, LAST, PP, TP
from swift_guard.preflight.planning import gains, memory, option_states, pipeline_split, plan
from swift_guard.preflight.planning.lengths import Lengths, Sample
from swift_guard.preflight.planning.memory import GIB, MemoryOptions
from tests.harness import datasets, real_sizes
from tests.harness.checking import command, report, report_of, swift_guard, unwrapped
from tests.harness.preparing import caches
from tests.harness.ranks import in_process
from tests.harness.training import LEAN, OFFLINE, PRECOMPUTED, argv, train

BALANCE = 'SWIFT_GUARD_BALANCE'
LEAN_HEAD = 'SWIFT_GUARD_LEAN_HEAD'
REFERENCE = 'SWIFT_GUARD_PRECOMPUTE_REFERENCE'
SHARE = 'SWIFT_GUARD_SHARE_PREFIX'
KEEP = 'SWIFT_GUARD_KEEP_ACTIVATIONS'

RECOMPUTE = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
AS_SFT = {'rlhf_type': None}
ROWS = 128  # one epoch of the job below
AMPLE_BYTES = 10_000 * GIB  # a device on which every activation fits
NO_OPTIONS = MemoryOptions(lean_head=False, precomputed_reference=False)


@pytest.fixture(scope='module')
def large(tmp_path_factory):
    model = in_process(real_sizes.build, 'Qwen3-8B', tmp_path_factory.mktemp('large'))
    return {**OFFLINE, **model, 'dataset': 'some/data', 'train_iters': 4, 'max_length': 8192}


def build_stages(words):
    with sandbox.entered(words) as (job, job_sandbox):
        return plan.check_job(job, job_sandbox).stages


@pytest.fixture(scope='module')
def stages(large):
    """Return the stages of a fully recomputed DPO job on 8 replicas."""
    flags = {**large, **RECOMPUTE, 'rlhf_type': 'dpo', 'micro_batch_size': 4, 'global_batch_size': 32}
    return in_process(build_stages, [str(word) for word in command(flags, ranks=8)])


def make_samples(length, *, sequences=2, prompt=0, system=0, supervised=1.0):
    """Return samples whose sequences have `prompt` tokens in common. All samples have the first `system` of those."""
    numbers = itertools.count(1)
    samples = []
    for _ in range(ROWS):
        own_prompt = next(numbers)
        token_ids = []
        for _ in range(sequences):
            tokens = np.full(length, next(numbers), dtype=np.int32)
            tokens[:prompt] = own_prompt
            tokens[:system] = 0
            token_ids.append(tokens)
        samples.append(Sample([length] * sequences, round(supervised * length * sequences), token_ids))
    return samples


def with_flags(stages, **flags):
    """Return the stages with other flags. These flags must not change which tensors a stage holds."""
    args = SimpleNamespace(**{**vars(stages[0].args), **flags})
    return [dataclasses.replace(stage, args=args) for stage in stages]


def estimate_speed(stages, data, device_bytes, max_length):
    return gains.estimate(stages, data, option_states.find(stages, data), device_bytes, max_length).report


def speed_of(stages, samples, *, device_bytes=AMPLE_BYTES, max_length=8192, rows=ROWS, env=None, **flags):
    """Return the report's `speed` for these samples."""
    stages = with_flags(stages, seq_length=max(max(sample.lengths) for sample in samples), **flags)
    if flags.get('packing'):
        stages[0].speed_obstacles = {BALANCE: 'the job is packed'}
    data = Lengths(rows=rows, tokens=rows * sum(samples[0].lengths), samples=samples)
    return in_process(estimate_speed, stages, data, device_bytes, max_length, env=env)


def option_of(name, *args, **options):
    return speed_of(*args, **options)['options'][name]


# Shared prefixes


def test_pairs_gain_what_their_repeats_allow(stages):
    sharing = option_of(SHARE, stages, make_samples(2000, prompt=1800))
    assert sharing['repeated_share'] == 0.45
    # Attention and the kernel launches are not shared.
    assert 1.6 < sharing['speedup'] < 1 / (1 - 0.45)

    control = option_of(SHARE, stages, make_samples(2000))
    assert control['repeated_share'] == 0
    assert control['speedup'] == 1


@pytest.mark.parametrize('repeated_share, expected', [(0.28, 1.37), (0.48, 1.86)])
def test_large_micro_batches_come_close_to_the_count_of_operations(stages, repeated_share, expected):
    """The expected gains count only matrix products, of which attention is about 4%. Kernel launches hardly matter."""
    samples = make_samples(1000, prompt=round(2000 * repeated_share))
    sharing = option_of(SHARE, stages, samples, micro_batch_size=16, global_batch_size=128)
    assert sharing['speedup'] == pytest.approx(expected, abs=0.04)


def test_a_system_prompt_is_shared_only_within_a_micro_batch(stages):
    samples = make_samples(1000, sequences=1, system=800)
    assert option_of(SHARE, stages, samples, **AS_SFT)['repeated_share'] == 0.6  # three of the four copies

    alone = option_of(SHARE, stages, samples, **AS_SFT, micro_batch_size=1, num_microbatches=4)
    assert alone['repeated_share'] == 0
    assert alone['speedup'] == 1


def test_a_system_prompt_is_shared_within_a_pack(stages):
    samples = make_samples(1000, sequences=1, system=800)
    packed = {'packing': True, 'packing_length': 8000, 'micro_batch_size': 1, 'num_microbatches': 4}
    assert option_of(SHARE, stages, samples, **AS_SFT, **packed)['repeated_share'] == 0.7  # seven of the eight copies


def test_a_micro_batch_with_media_shares_nothing(stages):
    samples = make_samples(1000, prompt=900)
    for sample in samples[::2]:
        sample.media = True
    # Only one in 16 micro-batches of four pairs has no media.
    assert option_of(SHARE, stages, samples)['repeated_share'] < 0.1
    assert option_of(SHARE, stages, samples, micro_batch_size=1, num_microbatches=4)['repeated_share'] == 0.225


def test_a_sample_that_stands_for_many_does_not_repeat_itself(stages):
    assert option_of(SHARE, stages, make_samples(1000)[:4], rows=5000)['repeated_share'] == 0
    assert option_of(SHARE, stages, make_samples(1000, prompt=900)[:4], rows=5000)['repeated_share'] == 0.45


def test_sharing_never_lowers_the_memory_estimate(stages):
    sharing = with_flags(stages, shares_prefixes=True)
    assert memory.peak_bytes(sharing, NO_OPTIONS) > memory.peak_bytes(stages, NO_OPTIONS)


# Kept activations


@pytest.mark.parametrize('tuner_type, limit', [('full', 4 / 3), ('lora', 3 / 2)])
def test_keeping_everything_saves_one_forward_pass(stages, tuner_type, limit):
    keeping = option_of(KEEP, stages, make_samples(1000, sequences=1), **AS_SFT, tuner_type=tuner_type)
    assert keeping['kept_share'] == 1
    assert 0.95 * limit < keeping['speedup'] < limit  # the output layer is never recomputed


def test_no_spare_memory_gains_nothing(stages):
    keeping = option_of(KEEP, stages, make_samples(1000), device_bytes=40 * GIB)
    assert keeping['kept_share'] == 0
    assert keeping['speedup'] == 1


def test_a_size_keeps_as_many_layers_as_fit(stages):
    layer_bytes = memory.bytes_to_keep_all_layers(memory.with_sequence_length(stages, 1000)[0], 0) / 36
    env = {KEEP: f'{9.5 * layer_bytes / GIB:.2f}GiB'}
    assert option_of(KEEP, stages, make_samples(1000), env=env)['kept_share'] == 9 / 36

    # The longest sample decides the job's peak, but shorter micro-batches keep more layers.
    mixed = [*make_samples(1000)[:1], *make_samples(250)[1:]]
    assert option_of(KEEP, stages, mixed, env=env)['kept_share'] > 0.9


def test_auto_in_a_pipeline_leaves_room_for_the_longest_allowed_sample(stages):
    def keeping(job_stages, max_length):
        options = {'device_bytes': 200 * GIB, 'max_length': max_length, 'pipeline_model_parallel_size': len(job_stages)}
        return option_of(KEEP, job_stages, make_samples(100), **options)

    first_stage = dataclasses.replace(stages[0], other_parts=['embedding'])
    limited = keeping([first_stage, *stages], max_length=100_000)
    assert limited['kept_share'] == 0
    assert limited['limited_by_max_length']
    assert keeping([first_stage, *stages], max_length=100)['kept_share'] == 1
    assert keeping(stages, max_length=100_000)['kept_share'] == 1


def test_auto_also_keeps_in_the_memory_that_other_options_free(stages):
    samples = make_samples(1000)
    just_full = memory.peak_bytes(memory.with_sequence_length(stages, 1000), NO_OPTIONS) / 0.9  # with the margin
    without_room = speed_of(stages, samples, device_bytes=40 * GIB)
    with_freed_room = speed_of(stages, samples, device_bytes=just_full)
    assert with_freed_room['options'][KEEP]['speedup'] == 1
    assert with_freed_room['together'] > 1.05 * without_room['together']


# The other options, and all together


def test_the_lean_head_gains_time_only_if_tokens_are_masked(stages):
    masked = option_of(LEAN_HEAD, stages, make_samples(1000, supervised=0.1))
    assert masked['supervised_share'] == 0.1
    assert masked['speedup'] > 1.04
    assert option_of(LEAN_HEAD, stages, make_samples(1000))['speedup'] < 1


def test_the_precomputed_reference_gains_time_from_the_second_epoch_on(stages):
    samples = make_samples(1000)
    assert option_of(REFERENCE, stages, samples, train_iters=2)['speedup'] == 1
    four_epochs = option_of(REFERENCE, stages, samples, train_iters=16)
    assert four_epochs['epochs'] == 4
    # Of five passes, the reference's is left in only one of the four epochs.
    assert four_epochs['speedup'] == pytest.approx(5 / 4.25, abs=0.01)


def test_the_options_compose(stages):
    speed = speed_of(stages, make_samples(2000, prompt=1800, supervised=0.1), train_iters=16)
    speedups = [option['speedup'] for option in speed['options'].values()]
    # An option that shortens the layers makes the output layer matter more, so the gains can exceed their product.
    assert np.prod(speedups) < speed['together'] < 1.15 * np.prod(speedups)
    assert speed['as_set'] == 1


def test_all_together_are_the_options_that_fast_turns_on(stages):
    samples = make_samples(1000, prompt=900)
    others_off = {BALANCE: '0', REFERENCE: '0', KEEP: 'off'}
    speed = speed_of(stages, samples, loss_scale='all', env=others_off)
    assert not speed['options'][LEAN_HEAD]['with_fast']
    assert speed['together'] == speed['options'][SHARE]['speedup']

    asked_for = speed_of(stages, samples, loss_scale='all', env={**others_off, **LEAN})
    assert asked_for['together'] < speed['together']
    assert asked_for['as_set'] == asked_for['options'][LEAN_HEAD]['speedup']


# The command


def pair_rows(count):
    """Return pairs whose prompts make up about 45% of the tokens, under a tokenizer with one token per byte."""
    rows = []
    for index in range(count):
        prompt = f'{index:03}'.ljust(70, '?')
        messages = [{'role': 'user', 'content': prompt}, {'role': 'assistant', 'content': 'y' * 8}]
        rows.append({'messages': messages, 'rejected_response': 'n' * 8})
    return rows


def test_the_report_shows_gains_obstacles_and_distinct_tokens(dpo, tmp_path):
    flags = {**dpo, 'micro_batch_size': 1, 'dataset': datasets.write_jsonl(tmp_path / 'pairs.jsonl', pair_rows(10))}
    _, output = swift_guard('plan', *command(flags), env={SHARE: '1', KEEP: 'auto'})
    text = unwrapped(output)
    assert 'Modelled speedup' in text
    assert 'On. 45% of the tokens repeat a prefix' in text
    assert ' distinct)' in text
    assert f'{KEEP}=auto - No effect: the job does not use --recompute_granularity full.' in text
    assert f'warning {KEEP} has no effect' in text
    assert f'{SHARE} has no effect' not in text


@pytest.mark.long
def test_fast_turns_on_what_applies_without_a_warning(sft):
    result = report('plan', {**sft, **RECOMPUTE}, env={'SWIFT_GUARD_FAST': '1'})
    speed = result['speed']
    assert {name for name, option in speed['options'].items() if option['on']} == {BALANCE, LEAN_HEAD, SHARE, KEEP}
    assert speed['as_set'] == speed['together']
    assert 'has no effect' not in str(result['warnings'])


def empty_the_list_of_safe_classes():
    from swift_guard.common import shareable_layers

    shareable_layers._LISTED = frozenset()


@pytest.mark.long
def test_an_unlisted_layer_class_is_an_obstacle_to_sharing(sft):
    result = report_of(['plan', *command(sft)], empty_the_list_of_safe_classes)
    assert 'not listed as safe' in result['speed']['options'][SHARE]['obstacle']


def test_a_size_that_does_not_fit_is_a_fault(large):
    flags = {**large, **RECOMPUTE, TP: 4, 'packing': True, 'max_length': 32768}
    too_much = report('plan', flags, '--device', 'H100', ranks=8, env={KEEP: '60GiB'})
    assert not too_much['ok']
    assert too_much['stages'][0]['bytes']['kept'] == 60 * GIB
    assert too_much['alternatives'][0]['variables'] == [f'{KEEP}=auto']
    assert too_much['speed']['not_modelled'] == 'the data was not read'

    (warning,) = [warning for warning in too_much['warnings'] if warning.startswith(f'{KEEP}=60GiB does not fit')]
    suggested = warning.partition('Lower it to ')[2].partition(',')[0]
    fitting = report('plan', flags, '--device', 'H100', ranks=8, env={KEEP: suggested})
    assert fitting['ok']
    assert fitting['stages'][0]['bytes']['kept'] > 0
    assert KEEP not in str(fitting['warnings'])


@pytest.mark.long
@pytest.mark.parametrize(
    'changes, env, option, reason',
    [
        ({'padding_free': False}, {SHARE: '1'}, SHARE, '--padding_free true'),
        ({'apply_rope_fusion': True}, {SHARE: '1'}, SHARE, '--apply_rope_fusion'),
        ({**RECOMPUTE, 'fp8_format': 'e4m3', 'fp8_recipe': 'delayed'}, {KEEP: 'auto'}, KEEP, '--fp8_recipe delayed'),
        ({}, PRECOMPUTED, REFERENCE, 'only the reference of DPO'),
        ({'tuner_type': 'lora', 'modules_to_save': 'output_layer', PP: 2}, LEAN, LEAN_HEAD, 'an adapter'),
        ({}, {**LEAN, 'SWIFT_GUARD_DISABLE': 'lean-head'}, LEAN_HEAD, 'SWIFT_GUARD_DISABLE'),
    ],
)
def test_an_option_that_cannot_act_says_why(sft, changes, env, option, reason):
    result = report('plan', {**sft, **changes}, env=env, ranks=changes.get(PP, 1))
    assert reason in result['speed']['options'][option]['obstacle']
    assert result['speed']['options'][option]['speedup'] is None
    assert result['speed']['as_set'] == 1
    assert f'{option} has no effect' in str(result['warnings'])


@pytest.mark.long
@pytest.mark.parametrize('method', ['rm', 'kto'])
def test_other_methods_are_modelled_too(dpo, tmp_path, method):
    rows = pair_rows(10)
    if method == 'kto':
        rows = [{'messages': row['messages'], 'label': index % 2 == 0} for index, row in enumerate(rows)]
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    speed = report('plan', {**dpo, **RECOMPUTE, 'rlhf_type': method, 'dataset': dataset})['speed']
    assert speed['not_modelled'] is None
    assert speed['options'][KEEP]['speedup'] > 1.1
    assert (speed['options'][SHARE]['repeated_share'] > 0.4) == (method == 'rm')


def count_repeats():
    """A setup for `train`. The rank's result is the share of repeated tokens in the batches that it trained on."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    from swift_guard.common import prefixes

    original = BaseMegatronTrainer._prepare_batch
    sequences_by_batch = []

    def record(self, data, *args, **kwargs):
        sequences_by_batch.append(prefixes.sequences_of(data))
        return original(self, data, *args, **kwargs)

    def repeated_share():
        repeated = sum(sum(prefixes.repeated_lengths(sequences)) for sequences in sequences_by_batch)
        return repeated / sum(map(len, itertools.chain(*sequences_by_batch)))

    BaseMegatronTrainer._prepare_batch = record
    return repeated_share


def rows_with_two_system_prompts():
    rows = datasets.chat_rows(96)
    for index, row in enumerate(rows):
        row['messages'].insert(0, {'role': 'system', 'content': 'ab'[index % 2] * 60})
    return rows


@pytest.mark.long
@pytest.mark.parametrize(
    'rows, changes',
    [
        (datasets.preference_rows(96), {'rlhf_type': 'dpo'}),
        (rows_with_two_system_prompts(), {'packing': True, 'packing_length': 1024, 'micro_batch_size': 1}),
    ],
    ids=['pairs', 'packs'],
)
def test_the_repeats_are_those_of_a_real_run(sft, tmp_path, rows, changes):
    flags = {**sft, **changes, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}
    flags.update(train_iters=None, num_train_epochs=1, dataset_shuffle=True, train_dataloader_shuffle=True)
    real = train(flags, tmp_path / 'out', count_repeats).job.succeeded().results[0]
    assert real > 0.2
    assert report('plan', flags)['speed']['options'][SHARE]['repeated_share'] == pytest.approx(real, abs=0.02)


def export_cached_dataset(flags):
    from swift.pipelines import export_main

    export_main(argv(flags))


@pytest.mark.long
def test_a_cached_dataset_has_the_repeats_of_its_source(sft, tmp_path):
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows_with_two_system_prompts())
    export = {name: sft.get(name) for name in ('model', 'model_type', 'template', 'use_hf')}
    export.update(dataset=dataset, to_cached_dataset=True, output_dir=tmp_path / 'cached')
    in_process(export_cached_dataset, export, env=caches(tmp_path))

    def repeated_share(**source):
        flags = {**sft, 'micro_batch_size': 8, 'global_batch_size': 8, 'train_iters': 12, **source}
        return report('plan', flags)['speed']['options'][SHARE]['repeated_share']

    from_cache = repeated_share(dataset=None, cached_dataset=tmp_path / 'cached/train')
    assert from_cache == pytest.approx(repeated_share(dataset=dataset), abs=0.02)
    assert from_cache > 0.3


def break_the_model():
    gains.Simulation = None


@pytest.mark.long
def test_a_failure_of_the_model_is_no_fault_of_the_job(sft):
    result = report_of(['plan', *command(sft)], break_the_model)
    assert result['ok']
    assert 'TypeError' in result['speed']['not_modelled']


# The split of a pipeline


@pytest.mark.parametrize(
    'stage_count, extra_on_last, micro_batches, layers',
    [
        (2, 4, 16, [20, 16]),
        (4, 8, 16, [11, 11, 11, 3]),
        (4, 6, 16, [9, 11, 11, 5]),
        (2, 0, 16, [18, 18]),  # no output layer
        (2, 4, 1, [18, 18]),  # with one micro-batch, the stages never work at the same time
    ],
)
def test_the_fastest_split(stage_count, extra_on_last, micro_batches, layers):
    split = pipeline_split.fastest_split(36, stage_count, extra_on_last, micro_batches)
    assert split.layers == layers
    assert (split.speedup > 1) == (len(set(layers)) > 1)


def test_an_even_split_gets_a_hint(large, data):
    flags = {**large, PP: 2, 'dataset': data['chat'], 'global_batch_size': 32}
    split = report('plan', flags, ranks=4)['pipeline_split']
    # The output layer has as many weights as 3.2 layers, so 20 and 16 layers are faster than 18 and 18.
    assert split['flags'] == {LAST: 16}
    assert split['speedup'] == pytest.approx(1.05, abs=0.01)


@pytest.mark.long
def test_a_split_that_the_user_chose_gets_no_hint(large, data):
    flags = {**large, PP: 2, FIRST: 18, 'dataset': data['chat'], 'global_batch_size': 32}
    assert report('plan', flags, ranks=4)['pipeline_split'] is None
