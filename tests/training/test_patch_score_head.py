"""A new classification head is initialised, and so is every other tensor."""

import math

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.releases import needs_fault
from tests.harness.training import train, without

OFF = without('score-head')


def fill_new_memory_with_nan():
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)  # In this mode, torch.empty returns NaN.


def list_what_is_not_finite():
    """Replace the training with a search for tensors that are not finite."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    names = []

    def search(self, *datasets):
        models = (*self.unwrapped_models, *getattr(self, 'ref_models', ()))
        for model in models:
            tensors = [*model.named_parameters(), *model.named_buffers()]
            names.extend(name for name, tensor in tensors if not tensor.isfinite().all())

    BaseMegatronTrainer.train = search
    return lambda: names


def not_finite(flags, folder, **options):
    return train(flags, folder, fill_new_memory_with_nan, list_what_is_not_finite, **options).job.succeeded().results


@needs_fault('score-head')
def test_a_new_head_is_the_same_in_every_layout(dpo, tmp_path):
    flags = {**dpo, 'rlhf_type': 'rm', 'train_iters': 2, 'save_safetensors': False}
    assert not_finite(flags, tmp_path / 'unpatched', env=OFF) == [['output_layer.weight']]
    alone = train(flags, tmp_path / 'alone', fill_new_memory_with_nan).losses
    assert alone[0] == pytest.approx(math.log(2), abs=0.1)
    assert train(flags, tmp_path / 'dp2', fill_new_memory_with_nan, ranks=2).losses == pytest.approx(alone, rel=1e-4)
    assert 'score-head' in flagged(tmp_path / 'unpatched')
    assert 'score-head' not in flagged(tmp_path / 'alone')


NEW_TOKENS = {'new_special_tokens': [f'<new{index}>' for index in range(130)]}


@pytest.mark.parametrize(
    'family, flags',
    [
        *(long(family, {}) for family in ('qwen3', 'llama', 'qwen2', 'qwen3_moe', 'qwen3_5', 'qwen3_5_moe')),
        long('qwen3_5_moe', {'mtp_num_layers': 1}),
        long('qwen3_5_moe', {'tuner_type': 'lora', 'freeze_vit': False}),
        long('qwen3', {'mtp_num_layers': 1}),
        long('qwen3_moe', {'mtp_num_layers': 1, 'pipeline_model_parallel_size': 2}),
        long('qwen3', NEW_TOKENS),
        long('llama', {**NEW_TOKENS, 'pipeline_model_parallel_size': 2}),
        long('llama', {'task_type': 'seq_cls', 'num_labels': 3, 'problem_type': 'regression', 'tuner_type': 'lora'}),
        long('llama', {'rlhf_type': 'dpo', **NEW_TOKENS}),
    ],
    ids=lambda value: value if isinstance(value, str) else '-'.join(value),
)
def test_no_other_tensor_is_left_uninitialised(sft, dpo, tiny, tmp_path, family, flags):
    job = dpo if 'rlhf_type' in flags else sft
    assert not_finite({**job, **tiny(family), **flags}, tmp_path, ranks=2) == [[], []]
