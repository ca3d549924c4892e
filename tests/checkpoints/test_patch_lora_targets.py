"""A warning names the layers that all-linear misses on MindSpeed."""

from safetensors import safe_open

from tests.harness.auditing import flagged
from tests.harness.training import train, without

WARNING = 'all-linear gives no LoRA to mlp.linear_fc2, self_attention.linear_proj'


def imitate_mindspeed_layer_classes():
    from megatron.core.extensions import transformer_engine
    from swift.megatron.utils import utils

    utils.TELinear = transformer_engine.TELinear = type('TELinear', (), {})


def test_layers_that_all_linear_misses_are_named(sft, tmp_path):
    flags = {**sft, 'tuner_type': 'lora', 'train_iters': 1, 'merge_lora': False}
    unpatched = train(flags, tmp_path / 'unpatched', imitate_mindspeed_layer_classes, env=without('lora-targets'))
    with safe_open(unpatched.checkpoint(1) / 'adapter_model.safetensors', 'numpy') as adapter:
        assert {key.split('.')[-3] for key in adapter.keys()} == {'q_proj', 'k_proj', 'v_proj', 'gate_proj', 'up_proj'}  # noqa: SIM118
    assert 'gives no LoRA' not in unpatched.job.output
    assert WARNING in train(flags, tmp_path / 'patched', imitate_mindspeed_layer_classes).job.succeeded().output
    assert 'gives no LoRA' not in train(flags, tmp_path / 'usual').job.succeeded().output

    assert 'lora-targets' in flagged(unpatched)
    assert 'lora-targets' in flagged(tmp_path / 'patched')  # The patch only warns.
    assert 'lora-targets' not in flagged(tmp_path / 'usual')
