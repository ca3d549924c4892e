"""The check `transformers` compares a MoE job's auxiliary losses, and tells their wrong strength from a fault."""

import pytest

from swift_guard.preflight.job import CP, EP
from tests.conformance import suite
from tests.conformance.suite import LORA, PADDED, PARALLEL, compare_one
from tests.conformance.test_transformers_check import forget_the_routers_scale
from tests.harness import architectures, datasets
from tests.harness.checking import details, report
from tests.harness.training import without

pytestmark = pytest.mark.long

APPLY = {'SWIFT_GUARD_AUX_LOSS': 'apply'}
# The coefficients are large, so that a few pad tokens change the gradients by more than the limit.
AUX = {'moe_aux_loss_coeff': [1.0], 'moe_z_loss_coeff': 0.1}
BLOCK = {'recompute_granularity': 'full', 'recompute_method': 'block', 'recompute_num_layers': 1}
BOTH_FLAGS = '--moe_aux_loss_coeff and --moe_z_loss_coeff'
AUX_FAULT = f"Without {BOTH_FLAGS} they agree, so the routers' auxiliary losses are wrong"


def assert_only_the_strength_is_warned_of(cell):
    assert cell.findings.faults == []
    assert len(cell.findings.warnings) == 1, cell.text
    assert f'do not have the strength given by {BOTH_FLAGS}' in cell.text
    assert 'SWIFT_GUARD_AUX_LOSS=apply' in cell.text


def test_the_fault_of_aux_loss_is_named(tmp_path):
    unpatched = compare_one('qwen3_moe', AUX, tmp_path / 'off', env=APPLY | without('aux-loss'))
    assert AUX_FAULT in ' '.join(unpatched.findings.faults), unpatched.text

    patched = compare_one('qwen3_moe', AUX, tmp_path / 'on', env=APPLY)
    assert patched.status == suite.EQUAL, patched.text


def test_without_the_setting_a_patch_that_is_off_gives_only_a_warning(tmp_path):
    cell = compare_one('qwen3_moe', AUX, tmp_path, env=without('aux-loss'))
    assert_only_the_strength_is_warned_of(cell)
    assert 'turn the patch `aux-loss` on' in cell.text


def test_the_warning_does_not_hide_the_fault_of_recompute_padding(tmp_path):
    flags = {**AUX, **PADDED, **BLOCK}
    unpatched = compare_one('qwen3_moe', flags, tmp_path / 'off', env=without('recompute-padding'))
    assert AUX_FAULT in ' '.join(unpatched.findings.faults), unpatched.text

    assert_only_the_strength_is_warned_of(compare_one('qwen3_moe', flags, tmp_path / 'on'))


def test_the_warning_does_not_hide_an_ignored_key(tmp_path):
    values = {**architectures.CONFIGS['deepseek_v2'], 'routed_scaling_factor': 2.5}
    cell = compare_one('deepseek_v2', AUX, tmp_path, config_values=values, setup=forget_the_routers_scale)
    assert 'Megatron does not follow `routed_scaling_factor`' in ' '.join(cell.findings.faults), cell.text


@pytest.mark.parametrize(
    'model_type, flags',
    [
        ('glm4_moe', {**PADDED, 'moe_router_load_balancing_type': ['seq_aux_loss']}),
        ('deepseek_v2', {CP: 2, 'moe_router_load_balancing_type': ['seq_aux_loss']}),
        ('qwen3_moe', {EP: 2, 'moe_router_load_balancing_type': ['global_aux_loss']}),
        ('qwen3_vl_moe', PARALLEL),
        ('llama4', {}),
        ('gpt_oss', {}),
    ],
    ids=['sigmoid-padded', 'packed-cp', 'global-dp', 'images-tp', 'llama4', 'gpt-oss'],
)
def test_the_stated_strength_raises_no_false_alarm(model_type, flags, tmp_path):
    cell = compare_one(model_type, {**AUX, **flags}, tmp_path, env=APPLY)
    assert cell.status == suite.EQUAL, cell.text


@pytest.mark.parametrize(
    'flags', [{'calculate_per_token_loss': False}, {**LORA, **PADDED, 'rlhf_type': 'dpo'}], ids=['sft', 'dpo']
)
def test_a_job_without_a_per_token_loss_needs_no_setting(flags, tmp_path):
    rows = datasets.preference_rows(8) if 'rlhf_type' in flags else None
    cell = compare_one('qwen3_moe', {**AUX, **flags}, tmp_path, rows=rows)
    assert cell.status == suite.EQUAL, cell.text


def test_a_rehearsal_passes_with_the_warning(sft, tiny):
    flags = {**sft, **tiny('qwen3_5_moe'), **PADDED, EP: 2, 'moe_aux_loss_coeff': 1e-2, 'mtp_num_layers': 1}
    result = report('rehearse', flags, ranks=2)
    assert result['ok'], str(result)
    assert 'do not have the strength given by --moe_aux_loss_coeff' in details(result, 'warning')['transformers']


def hide_the_routers():
    """Make Qwen3-MoE a model for which transformers does not say where the router logits come from."""
    import transformers

    del transformers.Qwen3MoePreTrainedModel._can_record_outputs['router_logits']


def test_a_model_without_router_logits_is_compared_without_the_losses(tmp_path):
    cell = compare_one('qwen3_moe', AUX, tmp_path, setup=hide_the_routers)
    assert cell.findings.faults == []
    assert cell.findings.compared_weights > 20
    assert 'The auxiliary losses were not compared, because transformers gives the logits of 0 of' in cell.text
