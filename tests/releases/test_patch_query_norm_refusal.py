"""query-norm-refusal: a model with latent attention is refused only if Megatron has added a norm to its queries."""

import pytest

from tests.harness import latent_attention
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.reference import reference_history
from tests.harness.releases import needs_fault
from tests.harness.tensors import worst_difference
from tests.harness.training import train, without
from tests.matrix.bench import LORA, TRAINING
from tests.matrix.gradients import capture_first_gradients

pytestmark = needs_fault('query-norm-refusal')
REFUSAL = "adds a norm to this model's query projection"


@pytest.fixture
def flags_with(data, tmp_path):
    """Return a function that gives the flags of a job on a model with this `q_lora_rank`."""

    def flags(q_lora_rank):
        model = in_process(latent_attention.build, tmp_path / 'model', {'q_lora_rank': q_lora_rank})
        return {**TRAINING, **model, 'dataset': data['chat']}

    return flags


def gradient_error(run, flags):
    return worst_difference(run.job.succeeded().results[0], reference_history(flags)['gradients'])[0]


def test_a_model_with_uncompressed_queries_is_refused(flags_with, tmp_path):
    flags = flags_with(q_lora_rank=None)
    unpatched = train(flags, tmp_path / 'unpatched', capture_first_gradients, env=without('query-norm-refusal'))
    assert gradient_error(unpatched, flags) > 1e-2
    assert 'query-norm-refusal' in flagged(unpatched)

    assert REFUSAL in train(flags, tmp_path / 'patched').job.errors[0]


def test_lora_does_not_hide_the_norm(flags_with, tmp_path):
    flags = {**flags_with(q_lora_rank=None), **LORA}
    assert REFUSAL in train(flags, tmp_path / 'patched').job.errors[0]


def test_a_model_with_compressed_queries_trains_correctly(flags_with, tmp_path):
    flags = flags_with(q_lora_rank=24)
    patched = train(flags, tmp_path / 'patched', capture_first_gradients)
    assert gradient_error(patched, flags) < 1e-4
    assert 'query-norm-refusal' not in flagged(patched)
