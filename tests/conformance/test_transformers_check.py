"""The check `transformers` names the fault of each patch that is off, and also a fault that no patch knows.

test_architectures.py has the controls: with the patches on, the check finds nothing in these models. Auxiliary
losses and saves have test files of their own, and test_patch_ngram_gradients.py uses the check too.
"""

import json
import re

import pytest

from swift_guard.preflight.job import TP
from tests.conformance import suite
from tests.conformance.suite import LORA, PADDED, PARALLEL, compare_one
from tests.harness import architectures, datasets, long, media_models
from tests.harness.training import without
from tests.models.test_patch_missing_head import zero_output_layer

WITH_A_WINDOW = {**architectures.QWEN2_7B, 'use_sliding_window': True, 'sliding_window': 4096, 'max_window_layers': 0}
FROZEN_ROUTERS = {'freeze_parameters_regex': r'.*\.router\.'}


@pytest.mark.parametrize(
    'patch, model_type, flags, pattern',
    [
        long('mlp-names', 'glm4', {}, r'saved model lacks \S+gate_up_proj'),
        long('expert-layout', 'qwen3_vl_moe', {}, r'worst is \S+\.(experts|mlp)\.'),
        long('adapter-targets', 'glm4_moe', LORA, r'PEFT does not apply the saved adapter to \S+\.mlp\.'),
        long('lora-gradients', 'deepseek_v2', {**LORA, **PARALLEL}, r'worst is \S+kv_a_proj_with_mqa\.lora_B'),
        long('deepstack-features', 'qwen3_vl', PADDED, r'worst is \S+deepstack'),
        long('deepstack-features', 'qwen3_vl', {TP: 2, 'sequence_parallel': True}, r'worst is \S+deepstack'),
        long('moe-routing', 'ernie4_5_moe', {}, r'saved model lacks \S+e_score_correction_bias'),
        long('llama4-attention', 'llama4', {}, 'attention_chunk_size'),
        long('frozen-router-bias', 'glm4_moe', FROZEN_ROUTERS, r'does not train \S+e_score_correction_bias'),
        long('adapter-reload', 'qwen2', {**LORA, 'lora_bias': 'all'}, r'No weight took .*q_proj\S*\.bias'),
        long('adapter-names', 'qwen2_vl', LORA, 'PEFT does not apply the saved adapter to '),
        long('muse-lora', 'muse_glimmer', LORA, r'worst is \S+self_attn\.\w+\.lora_'),
        long('side-files', 'qwen2', LORA, r'lacks generation_config.json.*no `base_model_name_or_path`'),
    ],
)
def test_the_fault_of_a_patch_that_is_off_is_named(patch, model_type, flags, pattern, tmp_path):
    cell = compare_one(model_type, flags, tmp_path, env=without(patch))
    assert re.search(pattern, cell.text), cell


@pytest.mark.long
@pytest.mark.parametrize(
    'model_type, flags',
    [('glm4_moe', FROZEN_ROUTERS), ('qwen2', {**LORA, 'lora_bias': 'all'}), ('qwen3_vl', {'freeze_vit': True})],
)
def test_flags_that_the_table_lacks_raise_no_false_alarm(model_type, flags, tmp_path):
    cell = compare_one(model_type, flags, tmp_path)
    assert cell.status == suite.EQUAL, cell.text


@pytest.mark.long
def test_an_ignored_window_is_named(tmp_path):
    ignored = compare_one('qwen2', {}, tmp_path / 'off', config_values=WITH_A_WINDOW, env=without('config-keys'))
    assert 'sliding_window=16' in ignored.text

    followed = compare_one('qwen2', {}, tmp_path / 'on', config_values=WITH_A_WINDOW)
    assert followed.status == suite.EQUAL, followed.text


@pytest.mark.long
@pytest.mark.parametrize(
    'patch, model_type, flags, error',
    [
        ('llama4-images', 'llama4', {}, 'to have the same dtype'),
        ('glm-images', 'glm4v_moe', {}, 'mm_token_type_ids'),
        ('router-adapter', 'glm4_moe', {**LORA, 'target_modules': ['all-router', 'linear_proj']}, "attribute 'dtype'"),
        ('adapter-empty-bias', 'gpt_oss', {**LORA, **PARALLEL, 'target_modules': ['linear_proj']}, 'out of range'),
    ],
)
def test_the_crash_of_a_patch_that_is_off_is_quoted(patch, model_type, flags, error, tmp_path):
    unpatched = compare_one(model_type, flags, tmp_path / 'off', env=without(patch))
    assert unpatched.text.startswith('Megatron cannot train the model'), unpatched.text
    assert error in unpatched.text

    patched = compare_one(model_type, flags, tmp_path / 'on')
    assert patched.status == suite.EQUAL, patched.text


@pytest.mark.long
def test_the_crash_on_a_video_is_quoted(tmp_path):
    dataset = media_models.write_rows(tmp_path, [['video'], [], ['video'], []], video_files=True)
    options = {
        'rows': [json.loads(line) for line in dataset.read_text().splitlines()],
        'build': media_models.build,
        'setup': media_models.use_small_token_ids,
    }
    unpatched = compare_one('glm4v_moe', {}, tmp_path / 'off', env=without('glm-videos'), **options)
    assert "'NoneType' object is not an iterator" in unpatched.text

    patched = compare_one('glm4v_moe', {}, tmp_path / 'on', **options)
    assert patched.status == suite.EQUAL, patched.text


@pytest.mark.long
def test_an_output_layer_that_is_not_loaded_is_named(tmp_path):
    tied_outside = {**architectures.CONFIGS['qwen3_vl'], 'tie_word_embeddings': True}
    options = {'config_values': tied_outside, 'rows': datasets.chat_rows(8), 'setup': zero_output_layer}
    unpatched = compare_one('qwen3_vl', {}, tmp_path / 'off', env=without('missing-head'), **options)
    assert unpatched.text.startswith('The loss is '), unpatched.text
    assert 'tie_word_embeddings' in unpatched.text

    # The patch loads the embedding, but Megatron trains the two weights separately, and the job warns of that.
    patched = compare_one('qwen3_vl', {}, tmp_path / 'on', **options)
    assert patched.text.startswith('The gradients of 2 of '), patched.text
    assert patched.status == suite.WARNED, patched.text


def forget_the_routers_scale():
    """Plant a fault that swift-guard knows nothing of: mcore-bridge does not read `routed_scaling_factor`."""
    from mcore_bridge.config import parser

    del parser.config_mapping['moe_router_topk_scaling_factor']


def test_an_unknown_ignored_key_is_found_by_search(tmp_path):
    values = {**architectures.CONFIGS['deepseek_v2'], 'routed_scaling_factor': 2.5}
    cell = compare_one('deepseek_v2', {}, tmp_path, config_values=values, setup=forget_the_routers_scale)
    assert cell.status == suite.DIFFERS
    assert 'Megatron does not follow `routed_scaling_factor`' in cell.text
    assert 'with 1.0 instead of 2.5' in cell.text
