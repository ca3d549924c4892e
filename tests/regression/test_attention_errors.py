import re

import pytest

from tests.harness.real_te import OLD_TE
from tests.harness.training import train, without


@pytest.mark.parametrize('direction', ['forward', 'backward'])
def test_a_kernel_failure_in_a_step_is_explained_and_not_retried(flash_sft, hopper, tmp_path, direction):
    def last_error(name, env):
        env = {**env, 'FAKE_FAULTS': f'flash_3:raise-in-training-{direction}', 'FAKE_CALLS': tmp_path / name}
        return train(flash_sft, tmp_path / 'out', env=env, import_path=hopper(OLD_TE)).job.errors[0]

    stock = last_error('stock', without('attention-errors', 'attention-probe'))
    assert stock.endswith('ValueError: basic_string::_M_create\n')

    patched = last_error('patched', without('attention-probe'))
    assert re.search(r'Step 1, rank 0 .* The flash_3 attention kernel failed with ValueError: basic_string', patched)
    assert re.search(r'Inputs: q \[\d+, 4, 16\] torch.bfloat16, k \[\d+, 2, 16\]', patched)
    assert 'transformer-engine 2.12.0' in patched
    assert 'Restart with --attention_backend flash_2' in patched
    assert (tmp_path / 'patched').read_text().count(direction) == 1


def fail_elsewhere():
    from swift.megatron.trainers import MegatronTrainer

    MegatronTrainer.loss_func = lambda *args, **kwargs: 1 / 0


def test_other_errors_pass_unchanged(sft, tmp_path):
    assert train(sft, tmp_path, fail_elsewhere).job.errors[0].endswith('ZeroDivisionError: division by zero\n')
