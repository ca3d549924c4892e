"""One step of a tiny GLM vision model, for the tests of glm-images and glm-videos."""

import pytest

from tests.harness import media_models
from tests.harness.ranks import in_process
from tests.harness.tensors import worst_difference
from tests.harness.training import train
from tests.matrix.gradients import capture_first_gradients


def job(family, folder, media):
    """Return the flags of one step on rows with these media."""
    model = in_process(media_models.build, family, folder / 'model')
    return {**media_models.ONE_STEP, **model, 'dataset': media_models.write_rows(folder, media, video_files=True)}


def first_step(flags, folder, **options):
    return train(flags, folder, media_models.use_small_token_ids, capture_first_gradients, **options)


def assert_matches_transformers(run, flags):
    """Compare the loss and the vision tower's gradients."""
    loss, gradients = in_process(media_models.in_transformers, flags)
    of_tower = {name: gradient for name, gradient in gradients.items() if '.visual.' in name}
    assert run.losses == pytest.approx([loss], rel=1e-5)
    error, name = worst_difference(run.job.results[0], of_tower)
    assert error < 1e-4, name
