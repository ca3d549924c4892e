"""Qwen3-VL's deepstack features reach their own tokens, and the tower gets their complete gradient."""

import pytest

from tests.harness import media_models
from tests.harness.auditing import flagged
from tests.harness.media_models import ONE_STEP, SMALL_FRAMES, use_small_token_ids
from tests.harness.ranks import in_process
from tests.harness.tensors import worst_difference
from tests.harness.training import train, without
from tests.matrix.gradients import capture_first_gradients

OFF = without('deepstack-features')
TOLERANCE = 1e-4
MEDIA = [['image', 'image'], [], ['video', 'image', 'video'], ['video']]
PADDED = {'padding_free': False}
SEQUENCE_PARALLEL = {'tensor_model_parallel_size': 2, 'sequence_parallel': True}
CONTEXT_PARALLEL = {'context_parallel_size': 2}


def job(family, folder, media=MEDIA, **columns):
    model = in_process(media_models.build, family, folder / 'model')
    return {**ONE_STEP, **model, 'dataset': media_models.write_rows(folder, media, **columns)}


def first_step(flags, folder, ranks=1, env=None):
    env = {**SMALL_FRAMES, **(env or {})}
    return train(flags, folder, use_small_token_ids, capture_first_gradients, ranks=ranks, env=env)


def gradients(run):
    return run.job.succeeded().results[0]


def error(run, expected):
    """Return the largest relative error of a gradient. A gradient that is 0 but for rounding is left out."""
    compared = {name: gradient for name, gradient in expected.items() if abs(gradient).max() > 1e-7}
    return worst_difference(gradients(run), compared)[0]


@pytest.fixture(scope='module')
def qwen3_vl(tmp_path_factory):
    return job('qwen3_vl', tmp_path_factory.mktemp('qwen3_vl'))


@pytest.fixture(scope='module')
def expected(qwen3_vl):
    """Return transformers' gradients."""
    return in_process(media_models.in_transformers, qwen3_vl, env=SMALL_FRAMES)[1]


def test_a_padded_micro_batch_has_the_gradients_of_transformers(qwen3_vl, expected, tmp_path):
    flags = {**qwen3_vl, **PADDED}
    assert error(first_step(flags, tmp_path / 'unpatched', env=OFF), expected) > 0.05
    assert error(first_step(flags, tmp_path / 'patched'), expected) < TOLERANCE
    assert 'pads its micro-batches of 4 samples' in flagged(tmp_path / 'unpatched')['deepstack-features']
    assert 'deepstack-features' not in flagged(tmp_path / 'patched')


def test_the_tower_gets_its_complete_gradient_under_sequence_parallelism(qwen3_vl, expected, tmp_path):
    flags = {**qwen3_vl, **SEQUENCE_PARALLEL}
    unpatched = gradients(first_step(flags, tmp_path / 'unpatched', ranks=2, env=OFF))
    merger = 'model.visual.deepstack_merger_list.0.linear_fc2.weight'
    assert unpatched[merger] == pytest.approx(expected[merger] / 2, abs=1e-6)
    assert error(first_step(flags, tmp_path / 'patched', ranks=2), expected) < TOLERANCE
    assert 'TP 2 and sequence parallelism' in flagged(tmp_path / 'unpatched')['deepstack-features']
    assert 'deepstack-features' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_a_padded_micro_batch_trains_under_context_parallelism(qwen3_vl, expected, tmp_path):
    flags = {**qwen3_vl, **PADDED, **CONTEXT_PARALLEL}
    assert 'shape mismatch' in first_step(flags, tmp_path / 'unpatched', ranks=2, env=OFF).job.errors[0]
    assert error(first_step(flags, tmp_path / 'patched', ranks=2), expected) < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize(
    'layout, ranks',
    [
        pytest.param(CONTEXT_PARALLEL, 2, id='cp'),
        pytest.param({**PADDED, 'tensor_model_parallel_size': 2}, 2, id='padded-tp'),
        pytest.param({**PADDED, 'pipeline_model_parallel_size': 2, 'micro_batch_size': 2}, 2, id='padded-pp'),
        pytest.param({**PADDED, **SEQUENCE_PARALLEL, **CONTEXT_PARALLEL}, 4, id='padded-sp-cp'),
        pytest.param(
            # One micro-batch has only text, and in another the second rank has no image token.
            {
                **SEQUENCE_PARALLEL,
                'micro_batch_size': 1,
                'recompute_granularity': 'full',
                'recompute_method': 'uniform',
                'recompute_num_layers': 1,
            },
            2,
            id='sp-recomputed',
        ),
    ],
)
def test_other_layouts_have_the_gradients_of_transformers(qwen3_vl, expected, tmp_path, layout, ranks):
    assert error(first_step({**qwen3_vl, **layout}, tmp_path / 'patched', ranks=ranks), expected) < TOLERANCE


@pytest.mark.long
def test_a_padded_dpo_pair_has_the_gradients_of_a_padding_free_one(tmp_path):
    flags = job('qwen3_vl', tmp_path, [['image']] * 4, rejected_response='No.')
    flags.update(rlhf_type='dpo', micro_batch_size=1)
    padding_free = gradients(first_step(flags, tmp_path / 'padding-free', env=OFF))
    assert error(first_step({**flags, **PADDED}, tmp_path / 'unpatched', env=OFF), padding_free) > 0.05
    assert error(first_step({**flags, **PADDED}, tmp_path / 'patched'), padding_free) < TOLERANCE
    assert 'deepstack-features' not in flagged(tmp_path / 'padding-free')
    assert 'several sequences for each row' in flagged(tmp_path / 'unpatched')['deepstack-features']
    assert 'deepstack-features' not in flagged(tmp_path / 'patched')


@pytest.mark.long
@pytest.mark.parametrize('family', ['qwen3_vl_moe', 'qwen3_omni_moe'])
def test_a_padded_moe_has_the_gradients_of_a_padding_free_one(family, tmp_path):
    flags = job(family, tmp_path)
    padding_free = gradients(first_step(flags, tmp_path / 'padding-free', env=OFF))
    flags.update(PADDED, **SEQUENCE_PARALLEL, expert_model_parallel_size=2)
    assert error(first_step(flags, tmp_path / 'unpatched', ranks=2, env=OFF), padding_free) > 0.05
    assert error(first_step(flags, tmp_path / 'patched', ranks=2), padding_free) < TOLERANCE
    assert 'deepstack-features' not in flagged(tmp_path / 'padding-free')
    assert 'deepstack-features' in flagged(tmp_path / 'unpatched')
    assert 'deepstack-features' not in flagged(tmp_path / 'patched')
