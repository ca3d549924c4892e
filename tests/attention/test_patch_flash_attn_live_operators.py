import runpy
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.harness.real_te import OLD_TE
from tests.harness.reference import reference_history
from tests.harness.training import train, without


def register_again_before(method, edit=('', '')):
    """Runs the interface a second time, as a plugin might, and refuses to call a freed operator."""
    from swift.megatron.trainers import MegatronTrainer
    from torch._library.custom_ops import OPDEFS

    interface = sys.modules['flash_attn_interface']
    original, train_step = getattr(MegatronTrainer, method), MegatronTrainer.train_step

    def after_registering_again(self, *args):
        copy = Path(self.args.output_dir, 'copy.py')
        copy.write_text(Path(interface.__file__).read_text().replace(*edit))
        runpy.run_path(str(copy))
        return original(self, *args)

    def checked_step(self, *args):
        te = sys.modules['transformer_engine.pytorch.attention.dot_product_attention.backends']
        megatron = sys.modules['megatron.core.transformer.attention']
        bound = interface._flash_attn_forward, interface._flash_attn_backward, te._flash_attn_bwd_v3
        of_megatron = [megatron._flash_attn_forward] if hasattr(megatron, '_flash_attn_forward') else []  # 0.16 on
        for operator in (*bound, *of_megatron):
            assert OPDEFS[operator._qualname] is operator, 'about to call a freed operator'
        return train_step(self, *args)

    setattr(MegatronTrainer, method, after_registering_again)
    MegatronTrainer.train_step = checked_step


@pytest.fixture
def run(flash_sft, hopper, tmp_path):
    def run(setup, env):
        return train(flash_sft, tmp_path / str(len(env['SWIFT_GUARD_DISABLE'])), setup, env=env, import_path=path)

    path = hopper(OLD_TE)
    return run


@pytest.mark.parametrize('moment', ['prepare_model', 'train'])
def test_freed_operators_are_rebound(run, sft, moment):
    setup = partial(register_again_before, moment)
    stock = run(setup, without('flash-attn-live-operators', 'attention-probe'))
    assert 'about to call a freed operator' in stock.job.errors[0]
    patched = run(setup, without('attention-probe'))
    assert patched.losses == pytest.approx(reference_history(sft)['loss'][:1], rel=5e-3)
    assert patched.job.output.count('freed operators were rebound') == 1


def test_an_operator_replaced_by_another_version_stops_the_job(run):
    setup = partial(register_again_before, 'train', ('cu_seqlens_q: Tensor | None', 'cu_seqlens_q: Tensor'))
    assert 'replaced by another version of flash attention' in run(setup, without('attention-probe')).job.errors[0]
