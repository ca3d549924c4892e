"""SWIFT_GUARD_FAST=1 turns on the speed options, and gives way to everything else that the user has set."""

import logging

import pytest

from swift_guard import settings
from swift_guard.activation import installation
from swift_guard.checkpoints import changeable
from swift_guard.common import speed_options
from swift_guard.log import logger
from swift_guard.patches import PATCHES
from swift_guard.patching import patch_named, status
from swift_guard.supervision import stack_differences

OPTIONS = [patch for patch in PATCHES if patch.setting and patch.setting[0].with_fast]
each_option = pytest.mark.parametrize('patch', OPTIONS, ids=lambda patch: patch.name)


@pytest.fixture(autouse=True)
def fast(monkeypatch):
    monkeypatch.setenv('SWIFT_GUARD_FAST', '1')


@pytest.fixture
def log(monkeypatch, caplog):
    """Begin a job, and capture what swift-guard logs in it."""
    monkeypatch.setattr(logger, 'handlers', [caplog.handler])
    speed_options.begin_job()
    yield caplog
    speed_options.begin_job()


def test_only_the_speed_options_change(monkeypatch):
    with_fast = settings.values()
    monkeypatch.delenv('SWIFT_GUARD_FAST')
    without_fast = settings.values()
    assert {name: value for name, value in with_fast.items() if value != without_fast[name]} == {
        'SWIFT_GUARD_FAST': True,
        'SWIFT_GUARD_BALANCE': True,
        'SWIFT_GUARD_LEAN_HEAD': True,
        'SWIFT_GUARD_PRECOMPUTE_REFERENCE': True,
        'SWIFT_GUARD_SHARE_PREFIX': True,
        'SWIFT_GUARD_KEEP_ACTIVATIONS': 'auto',
    }


@pytest.mark.parametrize(
    'setting, text, value, as_set',
    [
        (settings.BALANCE, '', True, 'SWIFT_GUARD_FAST=1'),
        (settings.BALANCE, '1', True, 'SWIFT_GUARD_BALANCE=1'),
        (settings.KEEP_ACTIVATIONS, '20GiB', '20GiB', 'SWIFT_GUARD_KEEP_ACTIVATIONS=20GiB'),
    ],
    ids=['empty', 'on', 'size'],
)
def test_an_options_own_variable_wins(monkeypatch, setting, text, value, as_set):
    monkeypatch.setenv(setting.name, text)
    assert setting.get() == value
    assert setting.as_set() == as_set


@pytest.mark.parametrize('setting', settings.speed_options(), ids=lambda setting: setting.name)
def test_the_advised_way_to_turn_an_option_off_works(monkeypatch, setting):
    name, value = setting.how_to_turn_off().removeprefix('set ').split('=')
    monkeypatch.setenv(name, value)
    assert not setting.get()
    monkeypatch.delenv('SWIFT_GUARD_FAST')
    assert setting.how_to_turn_off() == f'unset {setting.name}'


@each_option
@pytest.mark.parametrize('profile', ['full', 'core'])
def test_an_option_is_on_in_every_profile(monkeypatch, patch, profile):
    monkeypatch.setenv('SWIFT_GUARD_PROFILE', profile)
    assert patch.is_on()
    assert installation.setting_warnings() == []
    monkeypatch.delenv('SWIFT_GUARD_FAST')
    assert not patch.is_on()


@each_option
@pytest.mark.parametrize('word', [None, 'speed', 'all'], ids=['by-name', 'by-group', 'all'])
def test_disabling_an_option_wins_without_a_warning(monkeypatch, patch, word):
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', word or patch.name)
    assert speed_options.why_off(patch.setting[0]) == f'the patch {patch.name} is off. SWIFT_GUARD_DISABLE names it'
    assert installation.setting_warnings() == []


def test_a_requirement_is_kept_on_against_the_profile_but_not_against_disable(monkeypatch):
    required = patch_named('loss-normalisation')
    monkeypatch.setenv('SWIFT_GUARD_PROFILE', 'core')
    assert required.is_on()
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', required.name)
    assert not required.is_on()
    assert installation.setting_warnings() == []
    monkeypatch.setenv('SWIFT_GUARD_BALANCE', '1')
    assert required.is_on()


def test_an_incompatible_option_is_a_warning_only_if_its_own_variable_is_set(monkeypatch):
    patch = patch_named('lean-head')
    monkeypatch.setattr(patch, '_incompatibilities', ['swift.x:y does not exist'])
    assert installation.setting_warnings() == []
    assert 'lean-head' not in str(installation.caution())
    monkeypatch.setenv('SWIFT_GUARD_LEAN_HEAD', '1')
    assert len(installation.setting_warnings()) == 1
    assert 'lean-head' in installation.caution()


def test_a_command_that_does_not_train_names_only_the_variable_that_was_set():
    assert status.turned_on_settings(PATCHES) == [settings.FAST]


def test_a_reason_goes_into_the_list(monkeypatch, log):
    monkeypatch.setenv('SWIFT_GUARD_LEAN_HEAD', '0')
    speed_options.say_no_effect(settings.BALANCE, 'the data is packed')
    assert log.messages == []
    listed = speed_options.settle()
    assert 'SWIFT_GUARD_PRECOMPUTE_REFERENCE' in listed['on']
    assert listed['off'] == {
        'SWIFT_GUARD_BALANCE': 'the data is packed',
        'SWIFT_GUARD_LEAN_HEAD': 'its own variable turns it off',
    }
    (record,) = log.records
    assert record.levelno == logging.INFO
    assert 'Off: SWIFT_GUARD_BALANCE (the data is packed); SWIFT_GUARD_LEAN_HEAD (its own' in record.message


def test_a_reason_that_comes_after_the_list_gets_one_line(log):
    speed_options.settle()
    log.clear()
    for _ in range(2):
        speed_options.say_no_effect(settings.LEAN_HEAD, 'a hook reads the logits')
    (record,) = log.records
    assert record.levelno == logging.INFO
    assert record.message == 'SWIFT_GUARD_FAST=1 leaves SWIFT_GUARD_LEAN_HEAD off: a hook reads the logits.'


def test_an_option_that_is_also_set_by_itself_gets_one_warning(monkeypatch, log):
    monkeypatch.setenv('SWIFT_GUARD_BALANCE', '1')
    for _ in range(2):
        speed_options.say_no_effect(settings.BALANCE, 'the data is packed')
    (record,) = log.records
    assert record.levelno == logging.WARNING
    assert record.message == 'SWIFT_GUARD_BALANCE has no effect: the data is packed.'


def test_an_automatic_resume_may_change_any_speed_option():
    assert {settings.FAST, *settings.speed_options()} <= set(changeable.SETTINGS)


def node_facts(name):
    implied = settings.implied_by_fast()
    return {'node': name, 'versions': {}, 'patches': [], 'settings': settings.values(), 'implied': implied}


@pytest.mark.parametrize(
    'variable, value, difference',
    [
        ('SWIFT_GUARD_FAST', '0', 'SWIFT_GUARD_FAST: True for a; False for b'),
        ('SWIFT_GUARD_KEEP_ACTIVATIONS', '1GiB', 'SWIFT_GUARD_KEEP_ACTIVATIONS: auto for a; 1GiB for b'),
        ('SWIFT_GUARD_LEAN_HEAD', '1', 'SWIFT_GUARD_LEAN_HEAD: left to SWIFT_GUARD_FAST for a; set for b'),
    ],
)
def test_nodes_must_ask_for_the_options_in_the_same_way(monkeypatch, variable, value, difference):
    first = node_facts('a')
    assert stack_differences.compare([first, node_facts('b')]).error is None
    monkeypatch.setenv(variable, value)
    assert difference in stack_differences.compare([first, node_facts('b')]).error
