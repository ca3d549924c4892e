"""fused-padding: batches for cuDNN attention are padded to a multiple of 64 tokens."""

import pytest

from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import train, without


def watch_batch_lengths():
    """Make the rank's result say whether the length of every batch was a multiple of 64."""
    from swift.megatron.trainers import MegatronTrainer

    lengths = []
    prepare = MegatronTrainer._prepare_batch

    def record_length(self, data, vp_stage=None):
        lengths.append(data['input_ids'].shape[-1])
        return prepare(self, data, vp_stage)

    MegatronTrainer._prepare_batch = record_length
    return lambda: all(length % 64 == 0 for length in lengths)


def was_padded(run):
    return run.job.succeeded().results[0]


@pytest.mark.parametrize('padding_free', [True, False])
def test_batches_are_padded_for_cudnn_and_the_result_is_the_same(sft, tmp_path, padding_free):
    flags = {**sft, 'attention_backend': 'fused', 'padding_free': padding_free}
    assert not was_padded(train(flags, tmp_path / 'unpatched', watch_batch_lengths, env=without('fused-padding')))
    patched = train(flags, tmp_path / 'patched', watch_batch_lengths)
    assert was_padded(patched)
    assert_matches(patched, reference_history(sft))


def test_a_moe_model_is_padded_only_on_request(sft, tiny, tmp_path):
    flags = {**sft, **tiny('qwen3_moe'), 'attention_backend': 'fused', 'train_iters': 2}
    assert not was_padded(train(flags, tmp_path / 'default', watch_batch_lengths))
    assert was_padded(train(flags, tmp_path / 'all', watch_batch_lengths, env={'SWIFT_GUARD_FUSED_PADDING': 'all'}))
