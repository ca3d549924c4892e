"""A job's log, its record and `report` say which fixes matter for it, and which of those it lacks."""

import json
import logging

import pytest

from swift_guard.audit import live
from swift_guard.cli.main import main
from swift_guard.log import logger
from swift_guard.patching import patch_named
from swift_guard.run import record
from tests.audit.test_command import DENSE
from tests.harness.auditing import audit_of, flagged
from tests.harness.checking import command, report_of
from tests.harness.training import patches_on, train

HEADLINE = 'THIS JOB NEEDS A FIX THAT IS OFF'
CORE = {'SWIFT_GUARD_PROFILE': 'core'}


@pytest.fixture(scope='module')
def ipo(dpo):
    """Return the flags of one step with a loss that unpatched ms-swift ignores."""
    return {**dpo, 'loss_type': 'ipo', 'train_iters': 1}


def patches_in(findings):
    return {finding['patch'] for finding in findings}


def report_on(run, capsys, *options):
    capsys.readouterr()
    assert main(['report', str(run.output_dir), *options]) == 0
    return capsys.readouterr().out


def test_a_fix_that_matters_is_named_apart_from_the_others(ipo, tmp_path, capsys):
    run = train(ipo, tmp_path / 'out')
    assert 'loss-type: corrects ' in run.job.succeeded().output
    assert HEADLINE not in run.job.output
    assert 'loss-type' in patches_in(run.record['fixes']['corrected'])
    assert 'resume-schedule' in run.record['patches']
    assert 'resume-schedule' not in patches_in(run.record['fixes']['corrected'])
    assert run.record['fixes']['missing'] == []

    printed = report_on(run, capsys)
    assert 'loss-type: corrects ' in printed
    assert 'serious fault' not in printed

    moved = run.checkpoint(1).rename(tmp_path / 'served')
    (run.output_dir / 'swift_guard.json').unlink()
    assert 'loss-type' not in flagged(moved)


def test_a_job_without_a_fix_that_matters_is_warned_once(ipo, tmp_path, capsys):
    run = train(ipo, tmp_path, ranks=2, env=CORE)
    assert run.job.succeeded().output.count(HEADLINE) == 1
    consequence = audit_of(run)['faults'][0]['consequence']
    assert f'loss-type (serious): {consequence}' in run.job.output
    assert 'Set SWIFT_GUARD_ENABLE=loss-type' in run.job.output
    assert 'loss-type' in patches_in(run.record['fixes']['missing'])

    assert 'The run has a serious fault.' in report_on(run, capsys)
    assert 'loss-type' in patches_in(json.loads(report_on(run, capsys, '--json'))['audit']['faults'])


@pytest.fixture
def warnings_for(caplog, monkeypatch):
    """Return a function that gives the warnings of a job with these flags in this process."""
    monkeypatch.setattr(logger, 'propagate', True)
    monkeypatch.setattr(record, 'active_patches', patches_on)  # this process has not imported ms-swift

    def run(flags):
        caplog.clear()
        live.log(live.fixes_for(flags))
        return [record.message for record in caplog.records if record.levelno >= logging.WARNING]

    return run


def test_a_plain_job_is_not_warned_under_the_core_profile(warnings_for, monkeypatch):
    monkeypatch.setenv('SWIFT_GUARD_PROFILE', 'core')
    assert warnings_for(DENSE) == []


def test_a_patch_that_a_release_turns_off_is_warned_of(warnings_for, monkeypatch):
    flags = {**DENSE, 'rlhf_type': 'dpo', 'loss_type': 'ipo', 'calculate_per_token_loss': False}
    assert warnings_for(flags) == []

    monkeypatch.setattr(patch_named('loss-type'), '_incompatibilities', ['DPOTrainer.dpo_loss does not exist'])
    (warning,) = warnings_for(flags)
    assert 'DPOTrainer.dpo_loss does not exist' in warning


@pytest.mark.long
@pytest.mark.parametrize('env, section', [(None, 'corrected'), (CORE, 'missing')])
def test_plan_shows_the_same(ipo, env, section):
    report = report_of(['plan', *command(ipo)], env=env)
    assert 'loss-type' in patches_in(report['fixes'][section])
    assert report['ok']
