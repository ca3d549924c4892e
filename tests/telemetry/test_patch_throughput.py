"""The logged tokens, FLOPs and time left agree with independent counts."""

import time
from functools import partial

import pytest

from swift_guard.telemetry import log_metrics
from tests.harness import long
from tests.harness.micro_batches import record_repeats
from tests.harness.ranks import in_process
from tests.harness.reference import encode
from tests.harness.training import BALANCED, LEAN, SHARED, logged_steps, train, without
from tests.matrix.configurations import Configuration

PEAK = {'SWIFT_GUARD_PEAK_TFLOPS': '0.5'}


def count_tokens(flags):
    """Count all tokens and the supervised tokens of the first two steps together, with the template alone."""
    tokens = 0
    supervised = 0
    for sample in in_process(encode, flags):
        for name, labels in sample.items():
            if name.endswith('labels'):
                tokens += len(labels)
                supervised += sum(1 for label in labels[1:] if label != -100)
    return tokens, supervised


def slow_saves():
    """Make each save take 2 s longer."""
    from swift.megatron.trainers import base

    save = base.save_mcore_checkpoint

    def slow_save(*args, **kwargs):
        time.sleep(2)
        return save(*args, **kwargs)

    base.save_mcore_checkpoint = slow_save


def test_the_metrics_reach_tensorboard_and_a_save_is_not_step_time(sft, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = {**sft, 'train_iters': 5, 'save_steps': 2}
    unpatched = train({**flags, 'train_iters': 1}, tmp_path / 'unpatched', env={**PEAK, **without('throughput')})
    assert len(unpatched.losses) == 1
    assert not {'tokens_per_second', 'mfu', 'eta_seconds'} & logged_steps(unpatched.output_dir)[0].keys()

    run = train(flags, tmp_path / 'patched', slow_saves, env=PEAK)
    assert run.metric('mfu') == pytest.approx([tflops / 0.5 for tflops in run.metric('tflops_per_device')], rel=1e-2)
    steps = [step['tokens'] / step['tokens_per_second'] for step in logged_steps(run.output_dir)]
    saves = [line['seconds'] for line in run.timeline if line['event'] == 'save']
    # After step 3, two steps and two saves are to come.
    assert run.metric('eta_seconds')[2] == pytest.approx(steps[1] + steps[2] + 2 * saves[0], abs=0.3)
    tags = EventAccumulator(str(run.output_dir / 'runs')).Reload().Tags()['scalars']
    names = ('tokens_per_second', 'supervised_share', 'padding_share', 'mfu', 'data_wait_seconds', 'eta_seconds')
    assert {f'train/{name}' for name in (*names, 'repeated_share')} <= set(tags)


@pytest.mark.parametrize(
    'layout, env',
    [
        (Configuration(method='dpo', dp=2, pp='virtual', batching='padded'), {}),
        long(Configuration(tp=2, sp=True, cp=2, dp=2), BALANCED),
        long(Configuration(pp='even', dp=2, batching='packing'), {}),
        long(Configuration(method='dpo', cp=2, batching='packing'), {}),
        long(Configuration('hybrid', dp=2, ep=2), {**BALANCED, 'SWIFT_GUARD_BALANCE_TOKENS': 400}),
    ],
    ids=str,
)
def test_tokens_equal_an_independent_count(bench, tmp_path, layout, env):
    run = train(bench.flags(layout), tmp_path, ranks=layout.ranks, env=env)
    tokens = run.metric('tokens')
    shares = run.metric('supervised_share')
    supervised = sum(count * share for count, share in zip(tokens, shares, strict=True))
    expected_tokens, expected_supervised = count_tokens(bench.job_flags(*layout[:3]))
    assert sum(tokens) == expected_tokens
    assert round(supervised) == expected_supervised
    assert (max(run.metric('padding_share')) > 0) == (layout.batching == 'padded' or layout.cp > 1)
    assert 'mfu' not in logged_steps(tmp_path)[0]  # a CPU's peak is unknown
    assert ('repeated_share' in logged_steps(tmp_path)[0]) == (layout.batching != 'padded')


@pytest.mark.long
@pytest.mark.parametrize(
    'layout, changes, env',
    [
        (Configuration(method='dpo', dp=2), {'rpo_alpha': 0.5}, BALANCED),  # the batches carry their loss weights
        (Configuration('hybrid', 'dpo', batching='packing'), {}, {}),
    ],
    ids=str,
)
def test_repeated_tokens_equal_an_independent_count(bench, data, tmp_path, layout, changes, env):
    flags = {**bench.flags(layout), 'dataset': data['preferences'], **changes}
    run = train(flags, tmp_path, record_repeats, ranks=layout.ranks, env=env)
    expected = []
    for step_by_rank in zip(*run.job.succeeded().results, strict=True):
        expected.append(sum(repeated for micro_batches in step_by_rank for _, repeated in micro_batches))
    assert min(expected) > 0
    logged = [round(step['tokens'] * step['repeated_share']) for step in logged_steps(tmp_path)]
    assert logged == expected


@pytest.mark.long
def test_a_micro_batch_with_an_image_has_no_repeated_tokens(vision_sft, tmp_path):
    assert train({**vision_sft, 'train_iters': 1}, tmp_path).metric('repeated_share') == [0]


def count_operations():
    """The rank's result is the FLOPs of its step, by torch's counter and by our formulas."""
    from swift.megatron.trainers.base import BaseMegatronTrainer
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from swift_guard.telemetry import log_metrics

    step = BaseMegatronTrainer.train_step
    training_flops = log_metrics.training_flops
    flops = {}

    def counting(*args):
        # torch's counter has no formula for the CPU's fused attention kernel.
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            result = step(*args)
        flops['torch'] = counter.get_total_flops()
        return result

    BaseMegatronTrainer.train_step = counting
    log_metrics.training_flops = lambda *args, **kwargs: flops.setdefault('ours', training_flops(*args, **kwargs))
    return lambda: flops


@pytest.fixture(scope='module')
def wide(tmp_path_factory):
    """Return a function that builds a wide model, in which attention is a small part of the FLOPs.

    torch's counter counts the full square of attention, and MFU counts only the causal half.
    """
    from tests.harness.tiny_models import build

    def flags(family):
        folder = tmp_path_factory.mktemp('wide')
        sizes = {'hidden_size': 256}
        if 'moe' in family:
            sizes['moe_intermediate_size'] = 128
        else:
            sizes['intermediate_size'] = 512
        in_process(build, family, folder, 0, sizes)
        return {'model': folder, 'model_type': family, 'template': 'qwen3_5' if '3_5' in family else 'chatml'}

    return flags


@pytest.mark.parametrize(
    'job, family, changes, env',
    [
        ('sft', 'qwen3', {}, {}),
        ('dpo', 'qwen3_moe', {}, {}),
        long('sft', 'qwen3_moe', {'mtp_num_layers': 1}, {}),
        long('sft', 'qwen3_5_moe', {'max_length': 64, 'truncation_strategy': 'left'}, {}),  # no chunk is padded much
        long('dpo', 'qwen3', {'tuner_type': 'lora', 'lora_rank': 1}, {}),
        long('dpo', 'qwen3', {}, {'SWIFT_GUARD_PRECOMPUTE_REFERENCE': '1', **LEAN}),
    ],
    ids=str,
)
def test_the_flop_count_agrees_with_torchs_counter(request, wide, tmp_path, job, family, changes, env):
    flags = {**request.getfixturevalue(job), **wide(family), 'train_iters': 1, 'recompute_granularity': 'none'}
    flops = train({**flags, **changes}, tmp_path, count_operations, env=env).job.succeeded().results[0]
    # Qwen3.5's heads are wide for this model, and its vision tower runs on a dummy image.
    assert flops['ours'] == pytest.approx(flops['torch'], rel=0.07 if '3_5' in family else 0.05)


def count_decoder_operations():
    """The rank's result is the FLOPs of the linear layers of its decoder in one forward pass, by torch's counter."""
    import torch
    from swift.megatron.trainers.base import BaseMegatronTrainer
    from torch.utils.flop_counter import FlopCounterMode

    step = BaseMegatronTrainer.train_step
    flops = []

    def counting(forward, *args, **kwargs):
        with FlopCounterMode(display=False) as counter:
            result = forward(*args, **kwargs)
        by_operator = counter.get_flop_counts()['Global']
        flops.append(by_operator.get(torch.ops.aten.mm, 0) + by_operator.get(torch.ops.aten.addmm, 0))
        return result

    def counting_step(self, *args):
        decoder = self.unwrapped_models[0].decoder
        decoder.forward = partial(counting, decoder.forward)
        return step(self, *args)

    BaseMegatronTrainer.train_step = counting_step
    return lambda: sum(flops)


def note_our_count():
    """The rank's result is the FLOPs of its step by our formulas."""
    training_flops = log_metrics.training_flops
    flops = []

    def noting(*args, **kwargs):
        flops.append(training_flops(*args, **kwargs))
        return flops[-1]

    log_metrics.training_flops = noting
    return lambda: flops[0]


@pytest.mark.long
def test_the_flop_count_leaves_out_the_decoders_work_on_shared_tokens(sft, wide, tmp_path):
    flags = {**sft, **wide('qwen3_moe'), 'mtp_num_layers': 1, 'train_iters': 1, 'recompute_granularity': 'none'}
    flags['system'] = 'Every sample begins with this text.'
    decoder = train(flags, tmp_path / 'decoder', count_decoder_operations).job.succeeded().results[0]
    plain = train(flags, tmp_path / 'plain', note_our_count)
    sharing = train(flags, tmp_path / 'sharing', note_our_count, env=SHARED)
    for name in ('tokens', 'repeated_share'):
        assert sharing.metric(name) == plain.metric(name)

    saved = plain.job.succeeded().results[0] - sharing.job.succeeded().results[0]
    assert saved > 0
    # A backward pass costs two forward passes.
    assert saved == pytest.approx(3 * decoder * plain.metric('repeated_share')[0], rel=1e-3)


def test_peaks_by_name():
    names = (
        'NVIDIA H200',
        'NVIDIA H20',
        'NVIDIA H100 PCIe',
        'NVIDIA A100-SXM4-80GB',
        'NVIDIA H100 MIG 1g.10gb',
        'Tesla T4',
    )
    assert list(map(log_metrics.peak_tflops_by_name, names)) == [989, 148, 756, 312, 0, 0]
