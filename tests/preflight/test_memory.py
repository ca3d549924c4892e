"""What `plan` says that a rank holds."""

from unittest import mock

import pytest

from swift_guard.preflight.job import EP, FIRST, PP, TP
from tests.harness import long, real_sizes
from tests.harness.checking import report, swift_guard
from tests.harness.ranks import in_process
from tests.harness.training import BF16, LEAN, OFFLINE, OFFLOAD, PRECOMPUTED, train

PRECISION_AWARE = {'use_precision_aware_optimizer': True}


def _optimizer_tensors(wrapper):
    """Whatever it has that is no view of the model's own buffers."""
    inner = wrapper.optimizer
    for optimizer in (inner, *getattr(inner, 'sub_optimizers', ())) if inner else ():
        for group in optimizer.param_groups:
            yield from group['params']
        for state in optimizer.state.values():
            yield from (value for name, value in state.items() if name != 'step')
    yield from getattr(inner, 'cpu_copy_map_grad', {}).values()


def measure_after_a_step():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    measured = {}

    def storages(tensors):
        return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}

    def measure(trainer):
        weights = [each for model in trainer.unwrapped_models for each in model.parameters()]
        optimizers = getattr(trainer.optimizer, 'chained_optimizers', [trainer.optimizer])
        states = storages(tensor for each in optimizers for tensor in _optimizer_tensors(each))
        measured.update(
            weights=sum(each.nbytes for each in weights),
            gradients=sum(storages(each.main_grad for each in weights if each.requires_grad).values()),
            optimizer=sum(size for place, size in states.items() if place not in storages(weights)),
            reference=sum(each.nbytes for model in getattr(trainer, 'ref_models', ()) for each in model.parameters()),
        )

    BaseMegatronTrainer.save_checkpoint = measure
    return lambda: measured


@pytest.mark.parametrize(
    'job, family, ranks, changes',
    [
        ('dpo', 'llama', 4, {**BF16, PP: 2, FIRST: 3}),
        ('sft', 'qwen3_5_moe', 2, {**BF16, **OFFLOAD, **PRECISION_AWARE, EP: 2, 'mtp_num_layers': 1}),
        ('sft', 'qwen3', 2, {**BF16, **PRECISION_AWARE, TP: 2, 'exp_avg_dtype': 'bf16'}),
        ('sft', 'qwen3_moe', 1, {**BF16, **OFFLOAD, 'tuner_type': 'lora'}),
        ('sft', 'qwen3', 1, {'use_distributed_optimizer': False}),
    ],
    ids=['dpo-pp-dp', 'offload-ep-mtp', 'precision-aware-tp', 'lora-offload', 'fp32'],
)
def test_bytes_equal_those_of_a_real_run(request, vision_sft, tiny, tmp_path, job, family, ranks, changes):
    flags = {**request.getfixturevalue(job), **tiny(family), **changes, 'train_iters': 1}
    flags['external_plugins'] = vision_sft['external_plugins']
    real = train(flags, tmp_path, measure_after_a_step, ranks=ranks).job.succeeded().results
    stages = report('plan', flags, ranks=ranks)['stages']
    for stage, first_rank in zip(stages, real[:: ranks // len(stages)], strict=True):
        planned = {**stage['bytes'], 'optimizer': stage['bytes']['optimizer'] + stage['host_optimizer_bytes']}
        assert {name: planned[name] for name in first_rank} == first_rank


def measure_the_tower():
    """The bytes that its blocks keep for the backward pass, for each token of an image."""
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionBlock, Qwen3_5VisionModel

    forward, measured = Qwen3_5VisionModel.forward, []

    def counting(tower, patches, **named):
        kept, call = {}, Qwen3_5VisionBlock.__call__
        weights = {each.untyped_storage().data_ptr() for each in tower.parameters()}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        def watched(*args, **kwargs):
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                return call(*args, **kwargs)

        with mock.patch.object(Qwen3_5VisionBlock, '__call__', watched):
            output = forward(tower, patches, **named)
        measured.append(sum(size for place, size in kept.items() if place not in weights) / (len(patches) / 4))
        return output

    Qwen3_5VisionModel.forward = counting
    return lambda: measured[0]


@pytest.mark.parametrize('recomputing', [True, long(False)])
def test_a_trained_tower_keeps_about_what_is_planned(vision_sft, data, tmp_path, recomputing):
    flags = {**vision_sft, 'freeze_vit': False, 'vit_gradient_checkpointing': recomputing, 'train_iters': 1}
    real = train(flags, tmp_path, measure_the_tower).job.succeeded().results[0]

    def a_token(**changes):
        found = report('plan', {**flags, **changes})
        return found['stages'][0]['bytes']['activations'] / found['tokens_in_a_micro_batch']

    assert a_token() - a_token(dataset=data['chat']) == pytest.approx(real, rel=0.25)


@pytest.fixture(scope='module')
def large(tmp_path_factory):
    model = in_process(real_sizes.build, 'Qwen3-8B', tmp_path_factory.mktemp('large'))
    return {**OFFLINE, **model, 'dataset': 'some/data', 'train_iters': 10, 'max_length': 8192, 'packing': True}


def test_a_job_that_does_not_fit_gets_layouts_that_do(large):
    found = report('plan', large, '--device', 'H100', ranks=8)
    assert (found['ok'], len(found['alternatives'])) == (False, 3)
    assert found['stages'][0]['bytes']['weights'] == 2 * 8_190_735_360  # the model's published size
    other = next(each for each in found['alternatives'] if not each['variables'])
    fixed = report('plan', {**large, **other['flags']}, '--device', 'H100', ranks=8)
    assert (fixed['ok'], max(stage['peak'] for stage in fixed['stages'])) == (True, other['peak'])


def test_the_options_are_suggested_and_accounted_for(large):
    flags = {**large, 'rlhf_type': 'dpo', TP: 2, 'sequence_parallel': True, 'recompute_granularity': 'full'}
    flags.update(recompute_method='uniform', recompute_num_layers=1, max_length=16384)
    stock, lean = (report('plan', flags, ranks=8, env=env) for env in (None, {**LEAN, **PRECOMPUTED}))
    savings = {each['variable'].partition('=')[0]: each['saves'] for each in stock['suggestions']}
    assert savings.keys() == {*LEAN, *PRECOMPUTED}
    assert stock['stages'][0]['peak'] - sum(savings.values()) == lean['stages'][0]['peak']
    assert (lean['suggestions'], lean['stages'][0]['bytes']['reference']) == ([], 0)


def test_a_yaml_file_and_the_bars(large, tmp_path):
    import yaml

    flags = {**large, 'model': str(large['model']), PP: 2, TP: 2, 'packing': False, 'max_length': 32768}
    (tmp_path / 'job.yaml').write_text(yaml.safe_dump({'ENV': {'NPROC_PER_NODE': 8}, **flags}))
    code, output = swift_guard('plan', '--device', '96GB', 'megatron', 'sft', tmp_path / 'job.yaml')
    assert code == 0, output
    for words in ('TP 2, PP 2, DP 2', 'Stage 1: layers 19-36, head', 'WGG', '96.0 GiB', 'CAUTION'):
        assert words in output, output
