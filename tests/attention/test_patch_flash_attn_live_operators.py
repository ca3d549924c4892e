"""flash-attn-live-operators: operators that a second registration has freed are replaced before they are called."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.harness.real_te import OLD_TE
from tests.harness.reference import reference_history
from tests.harness.training import train, without


def register_again_before(method, edit=('', '')):
    """Run the interface file a second time before a trainer method, as a plugin might.

    `edit` is a replacement to make in the file first. Each step then asserts that no freed operator is about to run.
    """
    from swift.megatron.trainers import MegatronTrainer
    from torch._library.custom_ops import OPDEFS

    interface = sys.modules['flash_attn_interface']
    original = getattr(MegatronTrainer, method)
    train_step = MegatronTrainer.train_step

    def after_registering_again(self, *args):
        copy = Path(self.args.output_dir, 'copy.py')
        copy.write_text(Path(interface.__file__).read_text().replace(*edit))
        runpy.run_path(str(copy))
        return original(self, *args)

    def checked_step(self, *args):
        te = sys.modules['transformer_engine.pytorch.attention.dot_product_attention.backends']
        megatron = sys.modules['megatron.core.transformer.attention']
        operators = [interface._flash_attn_forward, interface._flash_attn_backward, te._flash_attn_bwd_v3]
        if hasattr(megatron, '_flash_attn_forward'):  # from megatron-core 0.16 on
            operators.append(megatron._flash_attn_forward)
        for operator in operators:
            assert OPDEFS[operator._qualname] is operator, 'about to call a freed operator'
        return train_step(self, *args)

    setattr(MegatronTrainer, method, after_registering_again)
    MegatronTrainer.train_step = checked_step


@pytest.fixture
def run(flash_sft, hopper, tmp_path):
    """Return a function that trains on a simulated H200 node, with these environment variables."""
    import_path = hopper(OLD_TE)

    def train_on_hopper(setup, env):
        output_dir = tmp_path / env['SWIFT_GUARD_DISABLE']
        return train(flash_sft, output_dir, setup, env=env, import_path=import_path)

    return train_on_hopper


@pytest.mark.parametrize('moment', ['prepare_model', 'train'])
def test_freed_operators_are_rebound(run, sft, moment):
    setup = partial(register_again_before, moment)
    unpatched = run(setup, without('flash-attn-live-operators', 'attention-probe'))
    assert 'about to call a freed operator' in unpatched.job.errors[0]
    patched = run(setup, without('attention-probe'))
    assert patched.losses == pytest.approx(reference_history(sft)['loss'][:1], rel=5e-3)
    assert patched.job.output.count('freed operators were rebound') == 1


def test_an_operator_replaced_by_another_version_stops_the_job(run):
    setup = partial(register_again_before, 'train', ('cu_seqlens_q: Tensor | None', 'cu_seqlens_q: Tensor'))
    assert 'replaced by another version of flash attention' in run(setup, without('attention-probe')).job.errors[0]
