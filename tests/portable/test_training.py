"""Real ms-swift and Megatron jobs on CPU ranks give the same results as transformers."""

import math

import pytest

from tests.harness.ranks import in_process
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import BF16, train, without

FULL_RECOMPUTE = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
LAYOUTS = {'one-rank': (1, {}), 'dp2': (2, {}), 'pp2': (2, {'pipeline_model_parallel_size': 2})}
VARIANTS = {'padding-free': {}, 'padded': {'padding_free': False}, 'recompute': FULL_RECOMPUTE}


@pytest.mark.parametrize('variant', VARIANTS)
@pytest.mark.parametrize('layout', LAYOUTS)
def test_sft_matches_transformers(sft, tmp_path, layout, variant):
    ranks, flags = LAYOUTS[layout]
    assert_matches(train({**sft, **flags, **VARIANTS[variant]}, tmp_path, ranks=ranks), reference_history(sft))


@pytest.mark.parametrize('family', ['llama', 'qwen2', 'qwen3_moe'])
def test_other_families_match_transformers(sft, tiny, tmp_path, family):
    flags = {**sft, **tiny(family)}
    assert_matches(train(flags, tmp_path), reference_history(flags))


def test_unpatched_ms_swift_runs_on_a_cpu(sft, tmp_path):
    run = train(sft, tmp_path, ranks=2, env=without('all'))
    assert_matches(run, reference_history(sft))
    assert run.record['patches'] == []


@pytest.mark.parametrize('layout', LAYOUTS)
def test_dpo_matches_an_independent_implementation(dpo, tmp_path, layout):
    ranks, flags = LAYOUTS[layout]
    run = train({**dpo, **flags}, tmp_path, ranks=ranks)
    assert_matches(run, reference_history(dpo))
    assert run.losses[0] == pytest.approx(math.log(2))


def logits_of_base_adapter_and_merged(base, checkpoint):
    """Return the logits of the base model, of the base model with the adapter, and of the merged model."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    load = AutoModelForCausalLM.from_pretrained
    models = load(base), PeftModel.from_pretrained(load(base), checkpoint), load(f'{checkpoint}-merged')
    with torch.no_grad():
        return [model(torch.arange(32)[None]).logits.numpy() for model in models]


def test_lora_trains_saves_and_merges(sft, tmp_path):
    flags = {**sft, 'tuner_type': 'lora', 'merge_lora': True, 'lr': 1e-2, 'lora_dropout': 0}
    run = train(flags, tmp_path, ranks=2)
    assert run.losses[0] == pytest.approx(reference_history(sft)['loss'][0], rel=1e-4)
    assert run.losses[-1] < run.losses[0] - 0.3
    base, adapted, merged = in_process(logits_of_base_adapter_and_merged, sft['model'], run.checkpoint(5))
    assert merged == pytest.approx(adapted, abs=1e-4)
    assert abs(merged - base).max() > 0.1


@pytest.mark.parametrize('padding_free', [True, False])
def test_qwen3_5_with_images_matches_transformers(vision_sft, tmp_path, padding_free):
    flags = {**vision_sft, 'train_iters': 2}
    assert_matches(train({**flags, 'padding_free': padding_free}, tmp_path), reference_history(flags))


@pytest.mark.long
def test_qwen3_5_trains_in_bf16_with_every_parallelism_and_fusion(vision_sft, tmp_path):
    flags = {
        **vision_sft,
        **BF16,
        **FULL_RECOMPUTE,
        'lr': 3e-3,
        'tensor_model_parallel_size': 2,
        'pipeline_model_parallel_size': 2,
        'expert_model_parallel_size': 2,
        'sequence_parallel': True,
        'mtp_num_layers': 1,
        'optimizer_cpu_offload': True,
        'optimizer_offload_fraction': 0.62,
        'use_precision_aware_optimizer': True,
        'moe_permute_fusion': True,
        'moe_grouped_gemm': True,
        'moe_shared_expert_overlap': True,
        'moe_aux_loss_coeff': 1e-6,
        'cross_entropy_loss_fusion': True,
    }
    run = train(flags, tmp_path, ranks=4)
    expected = reference_history({**vision_sft, 'lr': 3e-3})['loss']
    assert run.losses == pytest.approx(expected, rel=2e-2)
    assert run.losses[-1] < run.losses[0] - 0.3
    assert run.metric('mtp_1_loss')[-1] < run.metric('mtp_1_loss')[0]


def test_unsupported_flags_are_refused_by_name(sft, tmp_path):
    run = train({**sft, 'fp8_format': 'e4m3', 'tp_comm_overlap': True}, tmp_path / 'out')
    assert '--fp8_format e4m3, --tp_comm_overlap true is not supported by the portable backend' in run.job.errors[0]
    assert not run.output_dir.exists()
