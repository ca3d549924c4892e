import time

import pytest

from swift_guard.telemetry import figures
from tests.harness import long
from tests.harness.ranks import in_process
from tests.harness.reference import encode
from tests.harness.training import BALANCED, LEAN, logged_steps, train, without
from tests.matrix.configurations import Configuration

PEAK = {'SWIFT_GUARD_PEAK_TFLOPS': '0.5'}


def counted(flags):
    """The tokens and the supervised ones of the first two steps together, from the template alone."""
    rows = in_process(encode, flags)
    labels = [value for row in rows for name, value in row.items() if name.endswith('labels')]
    return sum(map(len, labels)), sum(token != -100 for each in labels for token in each[1:])


def slow_saves():
    from swift.megatron.trainers import base

    save = base.save_mcore_checkpoint
    base.save_mcore_checkpoint = lambda *args, **kwargs: time.sleep(2) or save(*args, **kwargs)


def test_the_figures_reach_tensorboard_and_a_save_is_no_step(sft, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = {**sft, 'train_iters': 5, 'save_steps': 2}
    stock = train({**flags, 'train_iters': 1}, tmp_path / 'stock', env={**PEAK, **without('throughput')})
    assert len(stock.losses) == 1
    assert not {'tokens_per_second', 'mfu', 'eta_seconds'} & logged_steps(stock.output_dir)[0].keys()

    run = train(flags, tmp_path / 'patched', slow_saves, env=PEAK)
    assert run.metric('mfu') == pytest.approx([each / 0.5 for each in run.metric('tflops_per_device')], rel=1e-2)
    steps = [step['tokens'] / step['tokens_per_second'] for step in logged_steps(run.output_dir)]
    saves = [line['seconds'] for line in run.timeline if line['event'] == 'save']
    # After step 3, two steps and two saves are to come.
    assert run.metric('eta_seconds')[2] == pytest.approx(steps[1] + steps[2] + 2 * saves[0], abs=0.3)
    tags = EventAccumulator(str(run.output_dir / 'runs')).Reload().Tags()['scalars']
    names = ('tokens_per_second', 'supervised_share', 'padding_share', 'mfu', 'data_wait_seconds', 'eta_seconds')
    assert {f'train/{name}' for name in names} <= set(tags)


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
    tokens, shares = run.metric('tokens'), run.metric('supervised_share')
    supervised = sum(count * share for count, share in zip(tokens, shares, strict=True))
    assert (sum(tokens), round(supervised)) == counted(bench.job_flags(*layout[:3]))
    assert (max(run.metric('padding_share')) > 0) == (layout.batching == 'padded' or layout.cp > 1)
    assert 'mfu' not in logged_steps(tmp_path)[0]  # a CPU's peak is unknown


def count_operations():
    from swift.megatron.trainers.base import BaseMegatronTrainer
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from swift_guard.telemetry import figures

    step, operations, found = BaseMegatronTrainer.train_step, figures.operations, {}

    def counting(*args):
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # it knows no CPU kernel
            result = step(*args)
        found['torch'] = counter.get_total_flops()
        return result

    BaseMegatronTrainer.train_step = counting
    figures.operations = lambda *args, **kwargs: found.setdefault('ours', operations(*args, **kwargs))
    return lambda: found


@pytest.fixture(scope='module')
def wide(tmp_path_factory):
    """Attention is a small part here: the counter takes its whole square, and MFU the causal half."""
    from tests.harness.tiny_models import build

    def flags(family):
        folder = tmp_path_factory.mktemp('wide')
        sizes = {
            'hidden_size': 256,
            **({'moe_intermediate_size': 128} if 'moe' in family else {'intermediate_size': 512}),
        }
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
def test_the_arithmetic_agrees_with_torchs_counter(request, wide, tmp_path, job, family, changes, env):
    flags = {**request.getfixturevalue(job), **wide(family), 'train_iters': 1, 'recompute_granularity': 'none'}
    found = train({**flags, **changes}, tmp_path, count_operations, env=env).job.succeeded().results[0]
    # Qwen3.5's heads are wide for this model, and its vision tower runs on a dummy picture.
    assert found['ours'] == pytest.approx(found['torch'], rel=0.07 if '3_5' in family else 0.05)


def test_peaks_by_name():
    names = (
        'NVIDIA H200',
        'NVIDIA H20',
        'NVIDIA H100 PCIe',
        'NVIDIA A100-SXM4-80GB',
        'NVIDIA H100 MIG 1g.10gb',
        'Tesla T4',
    )
    assert list(map(figures.peak_of, names)) == [989, 148, 756, 312, 0, 0]
