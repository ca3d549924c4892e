"""The shrinker keeps what a config says about the model, and gives native kernels sizes that they accept."""

import json
import types

import psutil
import pytest

from swift_guard.preflight.checks import BUG_NOTICE, NotChecked
from swift_guard.preflight.job import ETP, LAST, PP, TP, Job
from swift_guard.preflight.rehearsal import small_job, small_model
from tests.harness.architectures import QWEN2_7B, QWEN3_30B, dense
from tests.harness.checking import command, swift_guard, unwrapped
from tests.harness.ranks import in_process
from tests.harness.real_sizes import DEEPSEEK_V3

VISION = {'depth': 27, 'hidden_size': 1152, 'num_heads': 16, 'intermediate_size': 4304, 'out_hidden_size': 3584}
LONGROPE = {
    'rope_type': 'longrope',
    'factor': 8.0,
    'original_max_position_embeddings': 4096,
    'short_factor': [1.0] * 64,
    'long_factor': [1.0 + index for index in range(64)],
}
# Configs in the styles of their publishers, with old key names, flat multimodal sizes and keys that nothing reads.
WRITTEN_CONFIGS = {
    'flag that looks like a nested config': {'model_type': 'llama', **QWEN2_7B, 'is_llama_config': True},
    'longrope': {'model_type': 'llama', **QWEN2_7B, 'rope_scaling': LONGROPE},
    'width decided by the heads': {'model_type': 'olmoe', **dense(16, 2048, 1024, 16, 16), 'rope_scaling': None},
    'rotary_dim': {'model_type': 'minimax_m2', **dense(62, 3072, 1536, 48, 8), 'head_dim': 128, 'rotary_dim': 64},
    'flat multimodal': {
        'model_type': 'qwen2_5_vl',
        **QWEN2_7B,
        'rope_scaling': {'type': 'mrope', 'mrope_section': [16, 24, 24]},
        'vision_config': VISION,
    },
}


class PlainJob(Job):
    """A job that has its own defaults, so that these tests need not import ms-swift."""

    def __getitem__(self, name):
        return {TP: 1, PP: 1, ETP: 1, **self.flags}.get(name)


def shrunken(config, flags=None, native_kernels=False, **options):
    return small_model.shrink(config, PlainJob('sft', flags or {}), native_kernels=native_kernels, **options).config


def logit_shapes_in_transformers(folder):
    """Shrink each of the written configs, and return the shape of its logits in transformers."""
    import torch
    import transformers

    shapes = {}
    for name, written in WRITTEN_CONFIGS.items():
        real_folder = folder / name
        real_folder.mkdir()
        (real_folder / 'config.json').write_text(json.dumps(written))
        real_config = transformers.AutoConfig.from_pretrained(real_folder)
        job = PlainJob('sft', {'model': real_folder})
        small_model.write_config(job, real_config, real_folder / 'small', native_kernels=False, real_max_length=8192)

        config = transformers.AutoConfig.from_pretrained(real_folder / 'small')
        model_class = transformers.AutoModelForCausalLM
        if 'vision_config' in written:
            model_class = transformers.AutoModelForImageTextToText
        shapes[name] = tuple(model_class.from_config(config)(torch.arange(20)[None]).logits.shape)
    return shapes


def test_transformers_runs_the_shrunken_configs(tmp_path):
    assert in_process(logit_shapes_in_transformers, tmp_path) == dict.fromkeys(WRITTEN_CONFIGS, (1, 20, 512))


def test_keys_that_are_not_sizes_stay():
    kept = {
        'rope_scaling': {'type': 'yarn', 'factor': 40, 'mscale': 0.7, 'original_max_position_embeddings': 4096},
        'auto_map': {'AutoConfig': 'own.Config'},
        'q_lora_rank': None,
        'num_nextn_predict_layers': 1,
        'n_group': 8,
        'scoring_func': 'sigmoid',
    }
    small = shrunken({**DEEPSEEK_V3, **kept, 'quantization_config': {'quant_method': 'fp8'}}, real_max_length=8192)
    assert {key: small[key] for key in kept} == kept
    assert 'quantization_config' not in small


@pytest.mark.parametrize(
    'real, expected',
    [
        ({'first_k_dense_replace': 3}, {'num_hidden_layers': 2, 'first_k_dense_replace': 1}),
        ({'moe_layers': list(range(48))}, {'num_hidden_layers': 2, 'moe_layers': [0, 1]}),
        ({'mlp_only_layers': [0, 1, 20]}, {'num_hidden_layers': 3, 'mlp_only_layers': [0, 1]}),
        ({'decoder_sparse_step': 3}, {'num_hidden_layers': 3}),
        ({'first_k_dense_replace': 5, 'full_attention_interval': 2}, {'first_k_dense_replace': 3}),
        ({'no_rope_layers': [1, 1, 1, 0] * 12}, {'no_rope_layers': [1, 1, 1, 0]}),
        ({'use_sliding_window': True, 'max_window_layers': 40}, {'num_hidden_layers': 2, 'max_window_layers': 1}),
        ({'use_sliding_window': False, 'max_window_layers': 40}, {'num_hidden_layers': 2, 'max_window_layers': 2}),
        (
            {'moe_layer_start_index': 3, 'moe_layer_end_index': 47},
            {'moe_layer_start_index': 1, 'moe_layer_end_index': 1},
        ),
        ({'moe_layer_start_index': 3, 'moe_layer_end_index': 44}, {'num_hidden_layers': 3, 'moe_layer_end_index': 1}),
        ({'moe_layer_end_index': -1}, {'moe_layer_end_index': -1}),
        ({'moe_intermediate_size': [768] * 48}, {'moe_intermediate_size': [16, 16]}),
        ({'ple_layer_ids': [5]}, {'num_hidden_layers': 6, 'ple_layer_ids': [5]}),
    ],
)
def test_every_kind_of_layer_stays(real, expected):
    small = shrunken({**QWEN3_30B, **real})
    assert {key: small[key] for key in expected} == expected


def test_uneven_pipeline_stages_stay_uneven():
    small = small_model.shrink(DEEPSEEK_V3, PlainJob('sft', {PP: 8, LAST: 5}), native_kernels=True)
    assert small.config['num_hidden_layers'] == 9
    assert small.stage_flags == {LAST: 2}


def test_the_outer_copies_of_sizes_follow_the_language_model():
    flat = WRITTEN_CONFIGS['flat multimodal']
    text_config = {**QWEN2_7B, 'rope_parameters': {'rope_type': 'default', 'mrope_section': [16, 24, 24]}}
    small = shrunken({**flat, 'text_config': text_config})
    assert small['hidden_size'] == small['text_config']['hidden_size'] == 28 * 16
    assert small['rope_scaling'] == {'type': 'mrope', 'mrope_section': [2, 3, 3]}
    assert small['vision_config']['out_hidden_size'] == 28 * 16


@pytest.mark.parametrize('key', ['sliding_window', 'attention_chunk_size', 'floor_scale'])
def test_a_length_is_shortened_only_if_the_real_samples_cross_it(key):
    config = {**QWEN2_7B, key: 4096}
    assert shrunken(config, real_max_length=4097)[key] == 16
    assert shrunken(config, real_max_length=4096)[key] == 4096
    assert shrunken(config)[key] == 4096


def test_longrope_has_a_factor_for_each_frequency():
    rope = shrunken(WRITTEN_CONFIGS['longrope'], real_max_length=8192)['rope_scaling']
    assert rope['long_factor'] == [1, 9, 17, 25, 33, 41, 49, 57]
    assert rope['original_max_position_embeddings'] == 16


@pytest.mark.parametrize(
    'flags, hidden_size', [({}, 128), ({'moe_enable_deepep': True}, 512), ({'moe_token_dispatcher_type': 'flex'}, 512)]
)
def test_deepep_gets_a_multiple_of_512(flags, hidden_size):
    assert shrunken(DEEPSEEK_V3, flags, native_kernels=True)['hidden_size'] == hidden_size


def test_native_kernels_get_real_latent_heads_and_complete_tiles():
    small = shrunken(DEEPSEEK_V3, {'fp8_format': 'e4m3', TP: 2}, native_kernels=True)
    for key in ('qk_nope_head_dim', 'qk_rope_head_dim', 'v_head_dim'):
        assert small[key] == DEEPSEEK_V3[key]
    # In some configs of transformers, `head_dim` is another name for `qk_rope_head_dim`.
    assert small['head_dim'] == DEEPSEEK_V3['qk_rope_head_dim']
    for key in ('q_lora_rank', 'kv_lora_rank', 'moe_intermediate_size'):
        assert small[key] == 2 * 128


def test_native_kernels_get_the_real_head_size_of_each_tower():
    audio = {'encoder_layers': 32, 'd_model': 1280, 'encoder_attention_heads': 20, 'output_dim': 3584}
    thinker = {'text_config': QWEN2_7B, 'vision_config': VISION, 'audio_config': audio}
    small = shrunken({'thinker_config': thinker}, native_kernels=True)['thinker_config']
    assert small['vision_config']['hidden_size'] == small['vision_config']['num_heads'] * 72
    assert small['audio_config']['d_model'] == small['audio_config']['encoder_attention_heads'] * 64
    assert small['audio_config']['d_model'] < 1280


def test_a_wide_model_without_head_dim_stays_valid_for_transformers():
    small = shrunken({'text_config': dense(80, 8192, 29568, 64, 8)}, native_kernels=True)['text_config']
    assert small['head_dim'] == 64
    assert small['hidden_size'] == 64 * 64


@pytest.mark.parametrize('memory_gib, limit_mib', [(8, 400), (64, 2048), (2048, 4096)])
def test_the_limit_of_verify_follows_the_memory(monkeypatch, memory_gib, limit_mib):
    monkeypatch.setattr(psutil, 'virtual_memory', lambda: types.SimpleNamespace(total=memory_gib << 30))
    assert small_job.weight_limit(native_kernels=True) == limit_mib << 20
    assert small_job.weight_limit(native_kernels=False) == 400 << 20


def test_a_config_of_an_unknown_shape_is_a_limit():
    with pytest.raises(NotChecked, match='no number under the key `num_hidden_layers`') as caught:
        shrunken({'n_layer': 12})
    assert BUG_NOTICE not in str(caught.value)


def break_the_shrinker():
    small_model.shrink = None


def test_a_bug_is_not_reported_as_a_limit(sft, tmp_path):
    code, output = swift_guard('rehearse', *command(sft), setup=break_the_shrinker, env={'TMPDIR': tmp_path})
    assert code == 3, output
    assert BUG_NOTICE in unwrapped(output)
    assert 'limit' not in output.replace(str(tmp_path), '')
