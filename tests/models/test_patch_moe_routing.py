"""moe-routing: tokens go to the same experts as in transformers, with the same weights."""

from types import SimpleNamespace

import pytest

from swift_guard.models import routing
from tests.conformance.config_keys import EQUAL, NO_EFFECT, UNCHANGED, WARNED, sweep
from tests.harness import config_models, long
from tests.harness.auditing import flagged
from tests.harness.reference import assert_matches
from tests.harness.tensors import read_checkpoint
from tests.harness.training import RESUMABLE, resume_flags, train, without
from tests.models.planned import flagged_before_training

BIAS = 'model.layers.1.mlp.moe_statics.e_score_correction_bias'
MISSING_BIAS_WARNING = 'The checkpoint has no router bias'


@pytest.fixture(scope='module')
def ernie(data, tmp_path_factory):
    return config_models.one_step('ernie4_5_moe', tmp_path_factory.mktemp('ernie'), data['chat'])


def assert_saved_the_bias(run, flags):
    assert read_checkpoint(run.checkpoint(1))[BIAS].tolist() == read_checkpoint(flags['model'])[BIAS].tolist()


def test_ernies_bias_is_loaded_used_and_saved(ernie, tmp_path):
    in_transformers = config_models.first_step(ernie)

    unpatched = train(ernie, tmp_path / 'unpatched', env=without('moe-routing'))
    assert unpatched.losses != pytest.approx(in_transformers['loss'], rel=1e-4)
    assert BIAS not in read_checkpoint(unpatched.checkpoint(1))
    assert 'e_score_correction_bias is not loaded, used or saved' in unpatched.job.output
    assert 'checkpoint-1 has no router bias' in flagged(unpatched)['moe-routing']

    patched = train(ernie, tmp_path / 'patched')
    assert_matches(patched, in_transformers)
    assert_saved_the_bias(patched, ernie)
    assert 'moe-routing' not in flagged(patched)


@pytest.mark.parametrize(
    'layout',
    [
        long({'tensor_model_parallel_size': 2, 'sequence_parallel': True, 'expert_model_parallel_size': 2}, id='tp-ep'),
        long({'pipeline_model_parallel_size': 2, 'decoder_first_pipeline_num_layers': 1}, id='pp'),
    ],
)
def test_ernie_on_two_ranks(ernie, layout, tmp_path):
    run = train({**ernie, **layout}, tmp_path, ranks=2)
    assert_matches(run, config_models.first_step(ernie))
    assert_saved_the_bias(run, ernie)


@pytest.mark.long
def test_ernie_with_lora_keeps_the_bias_in_the_merged_model_only(ernie, tmp_path):
    flags = {**ernie, 'tuner_type': 'lora', 'target_modules': ['linear_qkv', 'all-router'], 'merge_lora': True}
    run = train(flags, tmp_path)
    assert run.losses == pytest.approx(config_models.first_step(ernie)['loss'], rel=1e-4)
    assert not [name for name in read_checkpoint(run.checkpoint(1)) if 'bias' in name]
    assert BIAS in read_checkpoint(tmp_path / 'checkpoint-1-merged')


@pytest.mark.long
@pytest.mark.parametrize('model_type', ['ernie4_5_moe', 'deepseek_v3'])
def test_checkpoints_pass_between_jobs_with_and_without_the_patch(model_type, data, tmp_path):
    flags = config_models.one_step(model_type, tmp_path / 'model', data['chat'])
    flags = {**flags, **RESUMABLE, 'train_iters': 2, 'save_steps': 1}
    off = without('moe-routing')
    unpatched = train(flags, tmp_path / 'unpatched', env=off)
    patched = train(flags, tmp_path / 'patched')
    assert 'moe-routing' in flagged(unpatched)
    assert 'moe-routing' not in flagged(patched)

    resumed = train(resume_flags(flags, patched.checkpoint(1)), tmp_path / 'resumed')
    assert resumed.losses == pytest.approx(patched.losses[1:], rel=1e-5)
    assert MISSING_BIAS_WARNING not in resumed.job.output

    train(resume_flags(flags, patched.checkpoint(1)), tmp_path / 'resumed_unpatched', env=off).job.succeeded()

    from_megatrons_format = train(resume_flags(flags, unpatched.checkpoint(1)), tmp_path / 'megatron')
    assert MISSING_BIAS_WARNING in from_megatrons_format.job.succeeded().output
    from_safetensors = train({**flags, 'model': unpatched.checkpoint(2)}, tmp_path / 'safetensors')
    assert MISSING_BIAS_WARNING in from_safetensors.job.succeeded().output


@pytest.mark.long
def test_the_gradients_of_deepseek_v2_with_groups(data, tmp_path):
    keys = {'topk_method': 'group_limited_greedy', 'n_routed_experts': 32, 'n_group': 8, 'topk_group': 3}
    keys.update(num_experts_per_tok=6, routed_scaling_factor=16.0)
    flags = config_models.one_step('deepseek_v2', tmp_path / 'model', data['chat'], **keys)
    assert_matches(train(flags, tmp_path / 'run'), config_models.first_step(flags))


@pytest.mark.parametrize(
    'model_type, key',
    [
        long('deepseek_v2', 'topk_method'),
        long('deepseek_v2', 'n_group'),
        long('deepseek_v3', UNCHANGED),
        long('glm4_moe', 'num_experts_per_tok'),
        long('glm4_moe', 'norm_topk_prob'),
    ],
)
def test_other_routers(model_type, key, tmp_path):
    *_, unpatched = sweep(model_type, tmp_path / 'unpatched', [key], env=without('moe-routing')).values()
    assert unpatched.result == WARNED, unpatched
    assert 'moe-routing' in flagged_before_training({'model': tmp_path / 'unpatched/model'})

    *_, patched = sweep(model_type, tmp_path / 'patched', [key]).values()
    assert patched.result in (EQUAL, NO_EFFECT), patched


def own_code_config(model_type, scoring_func, topk_method, chosen, groups, chosen_groups, normalised):
    """Return Megatron's config for a checkpoint whose config class is not one of transformers."""
    hf_config = SimpleNamespace(
        model_type=model_type,
        scoring_func=scoring_func,
        topk_method=topk_method,
        num_experts_per_tok=chosen,
        n_group=groups,
        topk_group=chosen_groups,
        norm_topk_prob=normalised,
    )
    return SimpleNamespace(
        hf_config=hf_config,
        num_moe_experts=64,
        moe_router_score_function=scoring_func,
        moe_router_enable_expert_bias=scoring_func == 'sigmoid',
        moe_router_topk=chosen,
        moe_router_num_groups=groups,
        moe_router_group_topk=chosen_groups,
        moe_router_pre_softmax=not normalised,
    )


@pytest.mark.parametrize(
    'values',
    [
        pytest.param(('deepseek_v3', 'sigmoid', 'noaux_tc', 8, 8, 4, True), id='two experts per group'),
        pytest.param(('kimi_k2', 'sigmoid', 'noaux_tc', 8, 1, 1, True), id='one group'),
        pytest.param(('deepseek_v2', 'softmax', 'greedy', 6, 1, 1, True), id='own code follows norm_topk_prob'),
        pytest.param(('unknown', 'sigmoid', 'noaux_tc', 8, 8, 2, False), id='unknown code'),
    ],
)
def test_own_code_that_needs_no_correction_keeps_megatrons_router(values):
    assert routing.corrected(own_code_config(*values)) is None


def test_own_code_of_deepseek_v2_scores_a_group_by_its_best_expert():
    config = own_code_config('deepseek_v2', 'softmax', 'group_limited_greedy', 6, 8, 3, False)
    assert routing.of_megatron(config).experts_per_group_score == 2
    assert routing.corrected(config).experts_per_group_score == 1
