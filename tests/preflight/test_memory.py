"""The memory that `plan` estimates agrees with real runs, and its suggestions fit."""

from unittest import mock

import pytest

from swift_guard.preflight.job import EP, FIRST, PP, TP
from tests.harness import long, real_sizes
from tests.harness.checking import report, swift_guard, unwrapped
from tests.harness.ranks import in_process
from tests.harness.training import BF16, LEAN, OFFLINE, OFFLOAD, PRECOMPUTED, train

PRECISION_AWARE = {'use_precision_aware_optimizer': True}


def optimizer_tensors(megatron_optimizer):
    """Yield the parameters, the state and the host gradients of an optimizer and of its sub-optimizers."""
    inner = megatron_optimizer.optimizer
    if not inner:
        return
    for optimizer in (inner, *getattr(inner, 'sub_optimizers', ())):
        for group in optimizer.param_groups:
            yield from group['params']
        for state in optimizer.state.values():
            yield from (value for name, value in state.items() if name != 'step')
    yield from getattr(inner, 'cpu_copy_map_grad', {}).values()


def storage_sizes(tensors):
    """Return the bytes of each storage behind these tensors, by its address. Views of one storage count once."""
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def parameters_of(models):
    parameters = []
    for model in models:
        parameters += model.parameters()
    return parameters


def measure_after_a_step():
    """A setup for `train`. The rank's result is the bytes that it holds after its step, by the parts of the report."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    measured = {}

    def measure(trainer):
        weights = parameters_of(trainer.unwrapped_models)
        weight_storages = storage_sizes(weights)
        gradient_storages = storage_sizes(weight.main_grad for weight in weights if weight.requires_grad)
        optimizer_storages = {}
        for optimizer in getattr(trainer.optimizer, 'chained_optimizers', [trainer.optimizer]):
            optimizer_storages.update(storage_sizes(optimizer_tensors(optimizer)))
        measured.update(
            weights=sum(weight.nbytes for weight in weights),
            gradients=sum(gradient_storages.values()),
            # Some of the optimizer's parameters are only views of the model's weights.
            optimizer=sum(size for address, size in optimizer_storages.items() if address not in weight_storages),
            reference=sum(weight.nbytes for weight in parameters_of(getattr(trainer, 'ref_models', ()))),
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
    """A setup for `train`. The rank's result is the bytes that the vision blocks save for backward, per image token."""
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionBlock, Qwen3_5VisionModel

    original_forward = Qwen3_5VisionModel.forward
    measured = []

    def measuring_forward(tower, patches, **kwargs):
        original_call = Qwen3_5VisionBlock.__call__
        weight_storages = storage_sizes(tower.parameters())
        saved_storages = {}

        def record_saved_tensor(tensor):
            saved_storages.update(storage_sizes([tensor]))
            return tensor

        def recording_call(*args, **kwargs):
            with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
                return original_call(*args, **kwargs)

        with mock.patch.object(Qwen3_5VisionBlock, '__call__', recording_call):
            output = original_forward(tower, patches, **kwargs)
        saved_bytes = sum(size for address, size in saved_storages.items() if address not in weight_storages)
        image_tokens = len(patches) / 4
        measured.append(saved_bytes / image_tokens)
        return output

    Qwen3_5VisionModel.forward = measuring_forward
    return lambda: measured[0]


@pytest.mark.parametrize('recomputing', [True, long(False)])
def test_a_trained_tower_saves_about_what_is_planned(vision_sft, data, tmp_path, recomputing):
    flags = {**vision_sft, 'freeze_vit': False, 'vit_gradient_checkpointing': recomputing, 'train_iters': 1}
    real = train(flags, tmp_path, measure_the_tower).job.succeeded().results[0]

    def bytes_per_token(**changes):
        result = report('plan', {**flags, **changes})
        return result['stages'][0]['bytes']['activations'] / result['tokens_in_a_micro_batch']

    assert bytes_per_token() - bytes_per_token(dataset=data['chat']) == pytest.approx(real, rel=0.25)


@pytest.fixture(scope='module')
def large(tmp_path_factory):
    model = in_process(real_sizes.build, 'Qwen3-8B', tmp_path_factory.mktemp('large'))
    return {**OFFLINE, **model, 'dataset': 'some/data', 'train_iters': 10, 'max_length': 8192, 'packing': True}


def test_a_job_that_does_not_fit_gets_layouts_that_do(large):
    result = report('plan', large, '--device', 'H100', ranks=8)
    assert not result['ok']
    assert len(result['alternatives']) == 3
    assert result['stages'][0]['bytes']['weights'] == 2 * 8_190_735_360  # the model's published size

    flags_only = next(alternative for alternative in result['alternatives'] if not alternative['variables'])
    fixed = report('plan', {**large, **flags_only['flags']}, '--device', 'H100', ranks=8)
    assert fixed['ok']
    assert max(stage['peak'] for stage in fixed['stages']) == flags_only['peak']


def test_the_options_are_suggested_and_accounted_for(large):
    flags = {**large, 'rlhf_type': 'dpo', TP: 2, 'sequence_parallel': True, 'recompute_granularity': 'full'}
    flags.update(recompute_method='uniform', recompute_num_layers=1, max_length=16384)
    default = report('plan', flags, ranks=8)
    with_options = report('plan', flags, ranks=8, env={**LEAN, **PRECOMPUTED})

    savings = {hint['variable'].partition('=')[0]: hint['saves'] for hint in default['suggestions']}
    assert savings.keys() == {*LEAN, *PRECOMPUTED}
    assert default['stages'][0]['peak'] - sum(savings.values()) == with_options['stages'][0]['peak']
    assert with_options['suggestions'] == []
    assert with_options['stages'][0]['bytes']['reference'] == 0


@pytest.mark.long
def test_the_host_memory_of_an_async_save_is_counted_up_to_its_cap(large):
    flags = {**large, TP: 2, 'no_save_optim': True}
    in_background = {**flags, 'async_save': True, 'save_total_limit': 2}
    usual_bytes = report('plan', flags, ranks=8)['host_bytes_a_node']
    model_bytes = 2 * 8_190_735_360
    assert report('plan', in_background, ranks=8)['host_bytes_a_node'] - usual_bytes == pytest.approx(model_bytes)
    capped = report('plan', in_background, ranks=8, env={'SWIFT_GUARD_SAVE_MEMORY': '8GiB'})
    assert capped['host_bytes_a_node'] - usual_bytes == 8 * 2**30


def test_a_yaml_file_and_the_bars(large, tmp_path):
    import yaml

    flags = {**large, 'model': str(large['model']), PP: 2, TP: 2, 'packing': False, 'max_length': 32768}
    (tmp_path / 'job.yaml').write_text(yaml.safe_dump({'ENV': {'NPROC_PER_NODE': 8}, **flags}))
    code, output = swift_guard('plan', '--device', '96GB', 'megatron', 'sft', tmp_path / 'job.yaml')
    assert code == 0, output
    for text in ('TP 2, PP 2, DP 2', 'Stage 1: layers 19-36, head', 'WGG', '96.0 GiB', 'CAUTION'):
        assert text in unwrapped(output), output
