"""GLM-4.5V trains on videos, with the loss and the gradients of transformers."""

import pytest

from tests.harness.training import without
from tests.models.glm_jobs import assert_matches_transformers, first_step, job

MEDIA = [['video'], ['image'], [], ['video']]


def test_glm_4_5v_trains_on_videos(tmp_path):
    flags = job('glm4v_moe', tmp_path, MEDIA)
    unpatched = first_step(flags, tmp_path / 'unpatched', env=without('glm-videos'))
    assert "'NoneType' object is not an iterator" in unpatched.job.errors[0]
    assert_matches_transformers(first_step(flags, tmp_path / 'patched'), flags)


@pytest.mark.long
def test_padded_rows_with_videos(tmp_path):
    flags = {**job('glm4v_moe', tmp_path, MEDIA), 'padding_free': False}
    assert_matches_transformers(first_step(flags, tmp_path / 'patched'), flags)
