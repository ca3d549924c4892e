"""Fused experts are copied once, and saved as the same bytes. tests/harness/saving.py says what counts as a copy."""

import pytest

from tests.harness import config_models, long, mlp_models, release_folder, tiny_models
from tests.harness.architectures import NEEDED_FLAGS
from tests.harness.ranks import in_process
from tests.harness.saving import SAVE_PATCHES, assert_same_results, saves_of
from tests.harness.training import without

# As in a real MoE, the experts are most of the model.
LARGE_EXPERTS = {'num_experts': 16, 'moe_intermediate_size': 256}
LORA = {'tuner_type': 'lora', 'merge_lora': True, 'lr': 1e-2}
EP2 = {'expert_model_parallel_size': 2}
TP2 = {'tensor_model_parallel_size': 2, 'sequence_parallel': True}
PP2 = {'pipeline_model_parallel_size': 2}
OFF_AND_ON = {'off': without('expert-join'), 'on': {}}


@pytest.fixture(scope='module')
def moe(vision_sft, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp('large-experts')
    in_process(tiny_models.build, 'qwen3_5_moe', folder, 0, LARGE_EXPERTS)
    return {**vision_sft, 'model': folder, 'dataset': data['chat'], 'micro_batch_size': 1}


def copies(save):
    """Return how many times the model's bytes were copied."""
    return save.copied / save.saved


@pytest.mark.parametrize('ep', [2, long(4), long(8)])
def test_the_writer_copies_at_most_twice_the_model(moe, tmp_path, ep):
    flags = {**moe, 'expert_model_parallel_size': ep, 'global_batch_size': ep}
    by_rank = saves_of(flags, tmp_path, OFF_AND_ON, ranks=ep)
    assert_same_results(by_rank)
    writer = by_rank[0]
    print(f'EP {ep}: {copies(writer["off"]):.2f} copies without the patch, and {copies(writer["on"]):.2f} with it')
    assert copies(writer['off']) > ep + 1
    assert 1 <= copies(writer['on']) <= 2


@pytest.mark.long
@pytest.mark.parametrize(
    'flags, ranks',
    [
        pytest.param({}, 1, id='one rank'),
        pytest.param({**EP2, **PP2, 'mtp_num_layers': 1}, 4, id='EP, PP and MTP'),
        pytest.param({**EP2, **TP2, 'expert_tensor_parallel_size': 2}, 4, id='EP, TP and ETP'),
        pytest.param({**EP2, **TP2, **PP2, **LORA}, 4, id='LoRA with EP, TP and PP'),
    ],
)
def test_each_layout_saves_the_same_files(vision_sft, tmp_path, flags, ranks):
    by_rank = saves_of({**vision_sft, **flags}, tmp_path, ranks=ranks)
    assert_same_results(by_rank)
    writer = by_rank[0]
    assert len(writer['on'].files) == (2 if 'tuner_type' in flags else 1)
    assert writer['on'].copied < writer['off'].copied
    assert writer['on in chunks'].copied < writer['off in chunks'].copied


def add_noise_to_biases(trainer):
    """transformers initialises the experts' biases to zero, which would hide their order."""
    import torch

    for name, parameter in trainer.unwrapped_models[0].named_parameters():
        if '.experts.' in name and '.bias' in name:
            parameter.data.add_(torch.rand_like(parameter))


@pytest.mark.parametrize(
    'model_type, sizes',
    [
        long('gpt_oss', {'intermediate_size': 512}),  # transposed, interleaved, and with biases
        long('qwen3_vl_moe', {'moe_intermediate_size': 512}),  # transposed
        long('qwen3_vl_moe', {'moe_intermediate_size': 32}, id='square'),  # expert-layout saves these untransposed
        long('llama4', {'intermediate_size': 512}),
    ],
)
def test_each_model_with_fused_experts_saves_the_same_files(sft, data, tmp_path, model_type, sizes):
    if model_type == 'llama4':
        flags = {
            **config_models.one_step('llama4', tmp_path / 'model', data['chat'], **sizes),
            **NEEDED_FLAGS['llama4'],
        }
    else:
        flags = mlp_models.short_job(model_type, sft, tmp_path, **sizes)
    by_rank = saves_of({**flags, **EP2}, tmp_path / 'out', OFF_AND_ON, add_noise_to_biases, ranks=2)
    assert_same_results(by_rank)
    assert copies(by_rank[0]['off']) > 2
    assert copies(by_rank[0]['on']) <= 2


@pytest.mark.long
def test_the_oldest_bridge_saves_the_same_files(sft, tmp_path):
    older = [release_folder(release) for release in ('ms-swift==4.1.3', 'mcore-bridge==1.0.2', 'datasets==3.6.0')]
    flags = {**mlp_models.short_job('gpt_oss', sft, tmp_path), **EP2}
    ways = {'off': without(*SAVE_PATCHES), 'on': {}}
    by_rank = saves_of(flags, tmp_path / 'out', ways, add_noise_to_biases, ranks=2, import_path=older)
    assert_same_results(by_rank)
    assert copies(by_rank[0]['on']) < copies(by_rank[0]['off'])


def pretend_experts_are_fp8(trainer):
    """Give each expert the bytes and the scales of a blockwise FP8 weight, which only a GPU can create."""
    import torch

    for name, parameter in trainer.unwrapped_models[0].named_parameters():
        if '.experts.' in name:
            parameter._rowwise_data = torch.randint(0, 256, parameter.shape, dtype=torch.uint8)
            parameter._rowwise_scale_inv = torch.rand(len(parameter) // 8, parameter.shape[1] // 8)
    trainer.bridge.fp8_block_size = 8
    trainer.bridge._is_fp8_param = lambda parameter: hasattr(parameter, '_rowwise_data')


@pytest.mark.long
def test_fp8_experts_and_their_scales_are_saved_the_same(sft, tmp_path):
    flags = mlp_models.short_job('qwen3_vl_moe', sft, tmp_path)
    by_rank = saves_of({**flags, **EP2}, tmp_path / 'out', before_saving=pretend_experts_are_fp8, ranks=2)
    assert_same_results(by_rank)
    writer = by_rank[0]
    assert any(name.endswith('experts.down_proj_scale_inv') for name in writer['on'].names)
    assert writer['on'].copied < writer['off'].copied


def double_experts_in_a_subclass(trainer):
    """Give the bridge a plugin's subclass, which needs the experts that `_set_mlp_state` returns."""

    class Doubling(type(trainer.bridge)):
        def _set_mlp_state(self, *args, ep_rank=None, **kwargs):
            exported = super()._set_mlp_state(*args, ep_rank=ep_rank, **kwargs)
            if ep_rank is not None:
                exported['experts.doubled'] = 2 * exported['experts.down_proj']
            return exported

    trainer.bridge.__class__ = Doubling
    trainer.bridge._get_hf_experts_attr = lambda *args: (True, True)


@pytest.mark.long
def test_a_plugins_method_still_gets_the_experts(moe, tmp_path):
    by_rank = saves_of(moe, tmp_path, OFF_AND_ON, double_experts_in_a_subclass)
    assert_same_results(by_rank)
    assert any(name.endswith('experts.doubled') for name in by_rank[0]['on'].names)
