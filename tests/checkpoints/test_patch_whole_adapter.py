"""A saved adapter holds everything that was trained, and has the trainer's loss in PEFT."""

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.saved_forms import evaluations, loss_in_transformers, validated
from tests.harness.training import as_unpatched, train, without

OFF = without('whole-adapter')
BOTH_TIED_MODULES = {'modules_to_save': ['word_embeddings', 'output_layer']}


@pytest.fixture
def job(sft, tiny, tmp_path):
    return lambda family, flags: validated({**sft, **tiny(family), 'tuner_type': 'lora', **flags}, tmp_path)


def has_same_loss_in_peft(flags, folder, **options):
    """Train, and return whether the saved adapter has the trainer's loss in PEFT."""
    run = train({**flags, 'merge_lora': False}, folder, **options)
    return evaluations(run) == [pytest.approx(loss_in_transformers(flags, run.checkpoint(2)), rel=1e-5)]


@pytest.mark.parametrize(
    'family, flags', [('llama', BOTH_TIED_MODULES), long('qwen2', {'lora_bias': 'all'})], ids=['tied', 'bias']
)
def test_peft_gets_the_trainers_loss(job, tmp_path, family, flags):
    assert not has_same_loss_in_peft(job(family, flags), tmp_path / 'unpatched', env=OFF)
    assert has_same_loss_in_peft(job(family, flags), tmp_path / 'patched')
    assert 'whole-adapter' in flagged(tmp_path / 'unpatched')
    assert 'whole-adapter' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_peft_loads_an_moe_adapter(job, tmp_path):
    with pytest.raises(AssertionError, match='does not work with lora_dropout'):
        has_same_loss_in_peft(job('qwen3_moe', {}), tmp_path / 'unpatched', env=OFF)
    assert has_same_loss_in_peft(job('qwen3_moe', {}), tmp_path / 'patched')
    assert 'whole-adapter' in flagged(tmp_path / 'unpatched')
    assert 'whole-adapter' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_training_one_of_two_tied_modules_in_a_pipeline(job, tmp_path):
    flags = job('llama', {'modules_to_save': ['word_embeddings'], 'pipeline_model_parallel_size': 2})
    assert train(flags, tmp_path / 'unpatched', ranks=2, env=OFF, timeout=25).job.exit_codes == [None, None]
    assert has_same_loss_in_peft(flags, tmp_path / 'patched', ranks=2)


@pytest.mark.long
def test_unpatched_ms_swift_reads_the_adapter(job, tmp_path):
    flags = {**job('llama', BOTH_TIED_MODULES), 'merge_lora': False}
    first = train(flags, tmp_path / 'first')
    again = train({**flags, 'adapters': first.checkpoint(2), 'lr': 0}, tmp_path / 'again', env=as_unpatched())
    assert evaluations(again) == pytest.approx(evaluations(first), rel=1e-6)
