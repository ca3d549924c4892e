"""The reference of a LoRA job runs without dropout and without its MTP loss."""

import json
import math
import shutil

import pytest

from tests.harness.auditing import flagged
from tests.harness.training import train, without
from tests.matrix.configurations import Configuration

OFF = without('reference-eval-mode')


def test_the_references_mtp_loss_is_not_logged(bench, tmp_path):
    flags = {**bench.flags(Configuration('hybrid-mtp', 'dpo', 'lora')), 'train_iters': 1}
    (patched,) = train(flags, tmp_path / 'patched').metric('mtp_1_loss')
    assert train(flags, tmp_path / 'unpatched', env=OFF).metric('mtp_1_loss') == [pytest.approx(2 * patched, rel=1e-4)]
    assert 'reference-eval-mode' in flagged(tmp_path / 'unpatched')
    assert 'reference-eval-mode' not in flagged(tmp_path / 'patched')


def test_a_reference_adapter_gets_no_dropout(bench, tmp_path):
    flags = {**bench.flags(Configuration('dense', 'dpo', 'lora')), 'train_iters': 1}

    def reference_log_probability(name, dropout, env=None):
        config = shutil.copytree(flags['adapters'], tmp_path / f'{name}-adapter') / 'adapter_config.json'
        config.write_text(json.dumps({**json.loads(config.read_text()), 'lora_dropout': dropout}))
        run = train({**flags, 'adapters': config.parent, 'ref_adapters': config.parent}, tmp_path / name, env=env)
        return run.metric('logps/chosen')[0] - run.metric('rewards/chosen')[0] / 0.1

    exact = reference_log_probability('exact', 0)
    assert not math.isclose(reference_log_probability('unpatched', 0.5, OFF), exact, rel_tol=1e-5)
    assert math.isclose(reference_log_probability('patched', 0.5), exact, rel_tol=1e-5)
    assert 'reference-eval-mode' in flagged(tmp_path / 'unpatched')
    assert 'reference-eval-mode' not in flagged(tmp_path / 'patched')
