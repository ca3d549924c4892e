"""GLM's vision models train on images, with the loss and the gradients of transformers."""

import pytest

from tests.harness.training import without
from tests.models.glm_jobs import assert_matches_transformers, first_step, job

OFF = without('glm-images')


def test_glm_4_5v_trains_on_images(tmp_path):
    flags = job('glm4v_moe', tmp_path, [['image'], ['image', 'image'], ['image'], ['image']])
    assert 'mm_token_type_ids must match' in first_step(flags, tmp_path / 'unpatched', env=OFF).job.errors[0]
    assert_matches_transformers(first_step(flags, tmp_path / 'patched'), flags)


@pytest.mark.long
def test_a_dense_model_trains_on_padded_rows_under_sequence_parallelism(tmp_path):
    flags = job('glm4v', tmp_path, [['image'], [], ['image', 'image'], []])
    flags.update(padding_free=False, tensor_model_parallel_size=2, sequence_parallel=True)
    assert_matches_transformers(first_step(flags, tmp_path / 'patched', ranks=2), flags)


@pytest.mark.long
def test_the_template_of_glm_4_1v_needs_no_patch(tmp_path):
    flags = {**job('glm4v', tmp_path, [['image'], [], ['image', 'image'], []]), 'template': 'glm4v'}
    assert_matches_transformers(first_step(flags, tmp_path / 'unpatched', env=OFF), flags)
