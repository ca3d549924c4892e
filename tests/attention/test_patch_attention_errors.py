"""attention-errors: an attention kernel's exception gains an explanation, and other exceptions stay unchanged."""

import re

import pytest

from tests.harness.ranks import in_process
from tests.harness.real_te import OLD_TE
from tests.harness.training import train, without


@pytest.mark.parametrize('direction', ['forward', 'backward'])
def test_a_kernel_failure_in_a_step_is_explained_and_not_retried(flash_sft, hopper, tmp_path, direction):
    def last_error(name, env):
        env = {**env, 'FAKE_FAULTS': f'flash_3:raise-in-training-{direction}', 'FAKE_CALLS': tmp_path / name}
        return train(flash_sft, tmp_path / 'out', env=env, import_path=hopper(OLD_TE)).job.errors[0]

    unpatched = last_error('unpatched', without('attention-errors', 'attention-probe'))
    assert unpatched.endswith('ValueError: basic_string::_M_create\n')

    patched = last_error('patched', without('attention-probe'))
    assert re.search(r'Step 1, rank 0 .* The flash_3 attention kernel failed with ValueError: basic_string', patched)
    assert re.search(r'Inputs: q \[\d+, 4, 16\] torch.bfloat16, k \[\d+, 2, 16\]', patched)
    assert 'transformer-engine 2.12.0' in patched
    assert 'Restart with --attention_backend flash_2' in patched
    assert (tmp_path / 'patched').read_text().count(direction) == 1


def fail_outside_attention():
    from swift.megatron.trainers import MegatronTrainer

    MegatronTrainer.loss_func = lambda *args, **kwargs: 1 / 0


def test_other_errors_pass_unchanged(sft, tmp_path):
    assert train(sft, tmp_path, fail_outside_attention).job.errors[0].endswith('ZeroDivisionError: division by zero\n')


def explain_failed_call(caller, direction):
    """Return the explanation of a failure in a non-causal flash-attn function that the module `caller` has called."""
    import torch

    from swift_guard.attention.kernel_errors import explain

    kernel = {'__name__': 'flash_attn.flash_attn_interface', 'torch': torch, 'direction': direction}
    exec(
        'class Attention(torch.autograd.Function):\n'
        '    def forward(ctx, q):\n'
        '        ctx.causal = False\n'
        '        return q * 1 if direction == "backward" else 1 / 0\n'
        '    def backward(ctx, gradient): 1 / 0',
        kernel,
    )
    try:
        eval('Attention.apply(torch.ones(1, requires_grad=True))', {**kernel, '__name__': caller}).backward()
    except ZeroDivisionError as error:
        return explain(error)


@pytest.mark.parametrize('direction', ['forward', 'backward'])
def test_the_vision_towers_failure_is_not_blamed_on_the_language_models_backend(direction):
    explanation = in_process(explain_failed_call, 'transformers.modeling_flash_attention_utils', direction)
    assert '--vit_attn_impl sdpa' in explanation
    assert '--attention_backend' not in explanation


def test_a_plugins_call_is_named():
    assert 'kernel that my_plugin called failed' in in_process(explain_failed_call, 'my_plugin', 'forward')
