"""A loaded adapter has the loss that it had when it was saved."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.saved_forms import evaluations, export, loss_in_transformers, validated
from tests.harness.training import BF16, FP32, RESUMABLE, as_unpatched, resume_flags, train, without

OFF = without('adapter-reload')
LORA = {'tuner_type': 'lora', 'merge_lora': False}


@pytest.fixture
def biased(sft, tiny, tmp_path):
    return validated({**sft, **tiny('qwen2'), **LORA, 'lora_bias': 'all'}, tmp_path)


def reloaded(flags, folder, **options):
    """Return the validation loss of a job that does not change its weights."""
    return evaluations(train({**flags, 'lr': 0, 'train_iters': 1}, folder, **options))


def test_adapters_loads_the_biases(biased, tmp_path):
    first = train(biased, tmp_path / 'first')
    flags = {**biased, 'adapters': first.checkpoint(2)}
    trained = pytest.approx(evaluations(first), rel=1e-6)
    assert reloaded(flags, tmp_path / 'unpatched', env=OFF) != trained
    assert reloaded(flags, tmp_path / 'patched') == trained
    assert 'adapter-reload' in flagged(tmp_path / 'unpatched')
    assert 'adapter-reload' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_a_resume_in_bf16_is_exact(biased, tmp_path):
    flags = {**biased, **BF16, **RESUMABLE, 'train_iters': 4, 'save_steps': 2, 'tensor_model_parallel_size': 2}
    first = train(flags, tmp_path / 'first', ranks=2)
    resumed = resume_flags(flags, first.checkpoint(2))
    assert train(resumed, tmp_path / 'unpatched', ranks=2, env=OFF).losses != first.losses[2:]
    assert train(resumed, tmp_path / 'patched', ranks=2).losses == first.losses[2:]
    assert 'adapter-reload' in flagged(tmp_path / 'unpatched')
    assert 'adapter-reload' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_a_resume_does_not_hang_if_only_one_pipeline_stage_has_biases(vision_sft, tmp_path):
    # The first three layers have linear attention with its `dt_bias`. The last layer has no bias.
    stages = {'pipeline_model_parallel_size': 2, 'decoder_first_pipeline_num_layers': 3}
    flags = {**vision_sft, **LORA, **RESUMABLE, **stages, 'train_iters': 2, 'save_steps': 1}
    first = train(flags, tmp_path / 'first', ranks=2)
    resumed = train(resume_flags(flags, first.checkpoint(1)), tmp_path / 'resumed', ranks=2)
    assert resumed.losses == pytest.approx(first.losses[1:], rel=1e-6)


@pytest.mark.long
def test_mcore_adapters_are_readable_with_and_without_the_patch(biased, tmp_path):
    flags = {**biased, **RESUMABLE, 'train_iters': 3, 'save_steps': 2}
    old = train(flags, tmp_path / 'old', env=OFF)
    assert train(resume_flags(flags, old.checkpoint(2)), tmp_path / 'from old').losses == old.losses[2:]
    new = train(flags, tmp_path / 'new')
    # Unpatched ms-swift cannot load an optimizer's state in fp32, whoever has saved it.
    without_optimizer = {**resume_flags(flags, new.checkpoint(2)), 'no_load_optim': True}
    assert len(train(without_optimizer, tmp_path / 'from new', env=as_unpatched()).losses) == 1

    merged = tmp_path / 'merged'
    export({**FP32, 'mcore_adapter': new.checkpoint(3), 'to_hf': True, 'output_dir': merged}, megatron=True).succeeded()
    assert loss_in_transformers(flags, merged) == pytest.approx(evaluations(new)[-1], rel=1e-5)


@pytest.mark.long
def test_an_mcore_base_does_not_overwrite_the_adapter(biased, tiny, tmp_path):
    base = tmp_path / 'base'
    export({**tiny('qwen2'), **FP32, 'to_mcore': True, 'output_dir': base}, megatron=True).succeeded()
    flags = {**biased, 'modules_to_save': ['word_embeddings'], 'mcore_model': base}
    first = train(flags, tmp_path / 'first')
    trained = pytest.approx(evaluations(first), rel=1e-6)
    assert reloaded({**flags, 'adapters': first.checkpoint(2)}, tmp_path / 'patched') == trained

    flags['lora_bias'] = 'none'  # Now only the embedding can explain a difference.
    first = train(flags, tmp_path / 'without biases')
    trained = pytest.approx(evaluations(first), rel=1e-6)
    assert reloaded({**flags, 'adapters': first.checkpoint(2)}, tmp_path / 'unpatched', env=OFF) != trained
    assert 'adapter-reload' in flagged(tmp_path / 'unpatched')
    assert 'adapter-reload' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_the_biases_of_linear_attention_and_of_a_tower_are_loaded(vision_sft, tmp_path):
    flags = validated({**vision_sft, **LORA, 'lora_bias': 'all'}, tmp_path)
    first = train(flags, tmp_path / 'first')
    again = train({**flags, 'adapters': first.checkpoint(2), 'lr': 0, 'train_iters': 1}, tmp_path / 'again')
    assert evaluations(again) == pytest.approx(evaluations(first), rel=1e-6)
    assert 'No weight took' not in again.job.output
