"""LoRA on a replicated layer gets the gradient of all tokens, and counts once in the gradient norm."""

import pytest

from tests.harness import latent_attention
from tests.harness.auditing import flagged
from tests.harness.backends import PORTABLE, REAL_TE
from tests.harness.ranks import in_process
from tests.harness.reference import assert_matches, reference_history
from tests.harness.tensors import worst_difference
from tests.harness.training import RESUMABLE, resume_flags, train, without
from tests.matrix.bench import LORA, TRAINING, _save_adapter_with_random_b
from tests.matrix.gradients import capture_first_gradients

OFF = without('lora-gradients')
TOLERANCE = 1e-4
LAYOUT = {'tensor_model_parallel_size': 2, 'expert_model_parallel_size': 2, 'sequence_parallel': True}


def build_adapters_as_on_an_old_npu():
    from mcore_bridge.tuners import lora

    lora._use_legacy_npu_local_linear = lambda: True


@pytest.fixture(scope='module')
def one_rank(data, tmp_path_factory):
    """Return the flags of two steps from an adapter that has LoRA on every linear layer and on the router."""
    folder = tmp_path_factory.mktemp('deepseek_v3')
    flags = {**TRAINING, **LORA, **in_process(latent_attention.build, folder / 'model')}
    flags.update(dataset=data['chat'], target_modules=['all-linear', 'all-router'])
    return {**flags, 'adapters': train(flags, folder / 'adapter', _save_adapter_with_random_b).checkpoint(0)}


def wrong_gradients(run, history):
    """Return the names of the tensors whose gradient differs from the gradient in transformers."""
    gradients = run.job.succeeded().results[0]
    errors = {name: worst_difference(gradients, {name: right})[0] for name, right in history['gradients'].items()}
    return {name.split('.', 4)[-1] for name, error in errors.items() if error > TOLERANCE}


@pytest.mark.parametrize('kernels', [PORTABLE, *(pytest.param(name, marks=pytest.mark.long) for name in REAL_TE)])
def test_lora_on_latent_attention_has_the_gradients_of_transformers(one_rank, backend, kernels, tmp_path):
    history = reference_history(one_rank)
    flags = {**one_rank, **LAYOUT, 'padding_free': kernels == PORTABLE}  # TE's attention in fp32 needs padded rows
    unpatched = backend(kernels).train(flags, tmp_path / 'unpatched', capture_first_gradients, ranks=2, env=OFF)
    assert wrong_gradients(unpatched, history) == {'q_a_proj.lora_B.weight', 'kv_a_proj_with_mqa.lora_B.weight'}
    assert 'lora-gradients' in flagged(unpatched)

    patched = backend(kernels).train(flags, tmp_path / 'patched', capture_first_gradients, ranks=2)
    assert not wrong_gradients(patched, history)
    assert_matches(patched, history)
    assert 'lora-gradients' not in flagged(patched)


@pytest.mark.long
def test_lora_on_a_router_with_the_plain_layers_of_an_old_npu(one_rank, tmp_path):
    history = reference_history(one_rank)
    flags = {**one_rank, **LAYOUT}
    setups = (build_adapters_as_on_an_old_npu, capture_first_gradients)
    unpatched = train(flags, tmp_path / 'unpatched', *setups, ranks=2, env=OFF)
    assert {'gate.lora_A.weight', 'gate.lora_B.weight'} <= wrong_gradients(unpatched, history)

    patched = train(flags, tmp_path / 'patched', *setups, ranks=2)
    assert not wrong_gradients(patched, history)
    assert_matches(patched, history)


@pytest.mark.long
def test_an_overlapped_shared_expert_is_not_taken_for_a_replicated_layer(one_rank, tmp_path):
    history = reference_history(one_rank)
    flags = {**one_rank, **LAYOUT, 'moe_shared_expert_overlap': True}
    patched = train(flags, tmp_path / 'patched', capture_first_gradients, ranks=2)
    assert not wrong_gradients(patched, history)
    assert_matches(patched, history)


@pytest.mark.long
def test_a_checkpoint_resumes_with_and_without_the_patch(one_rank, tmp_path):
    flags = {**one_rank, **LAYOUT, **RESUMABLE, 'adapters': None, 'train_iters': 3, 'save_steps': 2}
    patched = train(flags, tmp_path / 'patched', ranks=2)
    unpatched = train(flags, tmp_path / 'unpatched', ranks=2, env=OFF)
    without_patch = train(resume_flags(flags, patched.checkpoint(2)), tmp_path / 'off', ranks=2, env=OFF)
    assert without_patch.losses == patched.losses[2:]
    with_patch = train(resume_flags(flags, unpatched.checkpoint(2)), tmp_path / 'on', ranks=2)
    assert with_patch.losses == unpatched.losses[2:]
