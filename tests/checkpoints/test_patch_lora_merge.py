"""Saving a merged copy does not change the training, and the copy has all of the LoRA."""

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.saved_forms import evaluations, loss_in_transformers, validated
from tests.harness.training import BF16, train, without

OFF = without('lora-merge')
LORA = {'tuner_type': 'lora'}


def test_saving_does_not_change_the_training(sft, tmp_path):
    flags = {**sft, **BF16, **LORA, 'lr': 2e-2, 'train_iters': 3}
    unsaved = train(flags, tmp_path / 'unsaved').losses
    assert train({**flags, 'save_steps': 1}, tmp_path / 'unpatched', env=OFF).losses != unsaved
    assert train({**flags, 'save_steps': 1}, tmp_path / 'patched').losses == unsaved
    assert 'lora-merge' in flagged(tmp_path / 'unpatched')
    assert 'lora-merge' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_the_merged_copy_has_the_vision_towers_lora(vision_sft, tiny, tmp_path):
    flags = validated({**vision_sft, **tiny('qwen3_5'), **LORA, 'freeze_vit': False, 'freeze_aligner': False}, tmp_path)
    for env, agrees in ((OFF, False), (None, True)):
        run = train(flags, tmp_path / str(agrees), env=env)
        merged = loss_in_transformers(flags, run.output_dir / 'checkpoint-2-merged')
        assert (evaluations(run) == [pytest.approx(merged, rel=1e-5)]) == agrees
        assert ('lora-merge' not in flagged(run)) == agrees


@pytest.mark.parametrize(
    'family, layout',
    [
        ('qwen3_moe', {'pipeline_model_parallel_size': 2, 'virtual_pipeline_model_parallel_size': 2}),
        long(
            'qwen3_5_moe', {'tensor_model_parallel_size': 2, 'expert_model_parallel_size': 2, 'sequence_parallel': True}
        ),
        long('qwen3_5', {'mtp_num_layers': 1}),
    ],
    ids=['virtual-stages', 'tp2-ep2', 'mtp'],
)
def test_the_merged_copy_has_the_trainers_loss(sft, tiny, tmp_path, family, layout):
    flags = validated({**sft, **tiny(family), **LORA, **layout}, tmp_path)
    run = train(flags, tmp_path, ranks=2)
    assert evaluations(run) == [pytest.approx(loss_in_transformers(flags, tmp_path / 'checkpoint-2-merged'), rel=1e-5)]
