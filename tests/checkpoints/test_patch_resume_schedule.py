"""On a resume, the flags that the command names override the checkpoint's schedule."""

import math
import shutil

import pytest

from swift_guard.checkpoints.rate_curve import RateCurve
from swift_guard.patching import Versions
from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.ranks import run_ranks
from tests.harness.training import OFFLOAD, resume_flags, train, without

OFF = without('resume-schedule')


@pytest.mark.parametrize('optimizer', [{}, long(OFFLOAD), long({'use_distributed_optimizer': False})], ids=str)
def test_a_finished_run_is_extended(resumable, tmp_path, optimizer):
    flags = {**resumable, **optimizer, 'lr_decay_style': 'cosine', 'train_iters': 2}
    longer = {**resume_flags(flags, train(flags, tmp_path / 'first').checkpoint(2)), 'train_iters': 5, 'lr': 4e-3}
    unpatched = train({**longer, 'lr': flags['lr']}, tmp_path / 'unpatched', env=OFF)
    assert unpatched.metric('learning_rate') == [0] * 3
    patched = train(longer, tmp_path / 'patched')
    cosine = [2e-3 * (1 + math.cos(math.pi * step / 5)) for step in (3, 4, 5)]
    assert patched.metric('learning_rate') == pytest.approx(cosine, abs=1e-8)
    assert patched.losses[1] != unpatched.losses[1]
    assert "From step 3 the command's schedule replaces the checkpoint's" in patched.job.output
    assert 'max_lr 0.01 -> 0.004' in patched.job.output
    assert '--train_iters 5 (saved: 2)' in flagged(unpatched)['resume-schedule']
    assert 'resume-schedule' not in flagged(patched)

    shutil.rmtree(tmp_path / 'first')
    assert 'At step 3, the log has a learning rate of 0,' in flagged(unpatched)['resume-schedule']


@pytest.mark.long
def test_a_flag_that_is_left_out_keeps_its_saved_value_and_one_that_is_named_wins(resumable, tmp_path):
    flags = {**resumable, 'adam_beta2': 0.5}
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    short = train({**resume, 'lr': None, 'lr_decay_style': None, 'adam_beta2': None}, tmp_path / 'short')
    assert short.losses == uninterrupted.losses[2:]
    assert 'stay as in the checkpoint' in short.job.output
    default_named = {**resume, 'adam_beta2': 0.95}
    assert train(default_named, tmp_path / 'unpatched', env=OFF).losses == uninterrupted.losses[2:]
    assert train(default_named, tmp_path / 'patched').losses[1:] != uninterrupted.losses[3:]
    assert '--adam_beta2 0.95 (saved: 0.5)' in flagged(tmp_path / 'unpatched')['resume-schedule']
    assert 'resume-schedule' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_the_vision_tower_keeps_its_own_rate(vision_sft, tmp_path):
    flags = {**vision_sft, 'no_save_optim': False, 'no_save_rng': False, 'save_safetensors': False, 'save_steps': 2}
    flags.update(train_iters=4, freeze_vit=False, vit_lr=3e-2)
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    unpatched = train(resume, tmp_path / 'unpatched', env=OFF)
    expected = pytest.approx(uninterrupted.losses[2:], rel=1e-4)
    if Versions('megatron-core', '0.19', '1').match():  # These releases do not have this fault.
        assert unpatched.losses == expected
        assert 'resume-schedule' not in flagged(unpatched)
    else:
        assert unpatched.losses != expected
        assert '--vit_lr 0.03' in flagged(unpatched)['resume-schedule']
    assert train(resume, tmp_path / 'patched').losses == uninterrupted.losses[2:]
    assert 'resume-schedule' not in flagged(tmp_path / 'patched')


def rates_of_megatron(jobs):
    """Return, for each job's flags, the rate that upstream's scheduler gives after each step."""
    from types import SimpleNamespace

    from swift.megatron.utils.megatron_lm_utils import get_optimizer_param_scheduler

    rates = []
    for flags in jobs:
        group = {}
        scheduler = get_optimizer_param_scheduler(SimpleNamespace(**flags), SimpleNamespace(param_groups=[group]))
        rates.append([])
        for _ in range(flags['train_iters']):
            scheduler.step(increment=flags['global_batch_size'])
            rates[-1].append(group['lr'])
    return rates


@pytest.mark.long
def test_the_audit_expects_the_rates_that_megatron_gives():
    common = {'train_iters': 20, 'global_batch_size': 4, 'lr': 1e-3, 'min_lr': 1e-5, 'lr_warmup_init': 1e-6}
    common.update(lr_decay_iters=None, lr_warmup_iters=0, lr_warmup_fraction=None, lr_wsd_decay_iters=6)
    common.update(start_weight_decay=0.1, end_weight_decay=0.1, weight_decay_incr_style='constant')
    styles = [(style, 'linear') for style in ('constant', 'linear', 'cosine', 'inverse-square-root')]
    styles += [('WSD', shape) for shape in ('linear', 'cosine', 'exponential', 'minus_sqrt')]
    jobs = []
    for style, shape in styles:
        for changes in ({}, {'lr_warmup_iters': 3}, {'lr_warmup_fraction': 0.17, 'lr_decay_iters': 15}):
            jobs.append({**common, **changes, 'lr_decay_style': style, 'lr_wsd_decay_style': shape})

    for flags, rates in zip(jobs, run_ranks(rates_of_megatron, jobs).succeeded().results[0], strict=True):
        curve = RateCurve(flags, 20)
        assert [curve.after(step) for step in range(1, 21)] == pytest.approx(rates, rel=1e-9), flags
