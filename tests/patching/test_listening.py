"""Listeners of an event, and what becomes of their errors."""

import pytest

from swift_guard.log import logger
from swift_guard.patching import Hooks, Patch, events
from swift_guard.patching.listening import Listeners


def call(upstream, *hook_sets):
    """Announce the first event of these hooks around `upstream`."""
    listeners = [wrap.listener for hooks in hook_sets for wrap in hooks.wrapped if wrap.runs()]
    return events.BACKWARD.announce(Listeners(listeners), upstream)


def fail(*_):
    raise ValueError('planted')


@pytest.fixture
def hooks(monkeypatch):
    hooks = Hooks('example')
    monkeypatch.setattr(hooks, 'enabled', lambda: True)
    return hooks


def test_listeners_nest_in_their_order_and_see_the_result(hooks):
    seen = []

    @hooks.observes(events.BACKWARD.during)
    def outer(record):
        seen.append('outer begins')
        yield
        seen.append('outer ends')

    hooks.acts(events.BACKWARD.before)(lambda record: seen.append('before'))
    hooks.observes(events.BACKWARD.after)(lambda record: seen.append(record.result))
    assert call(lambda: 7, hooks) == 7
    assert seen == ['outer begins', 'before', 7, 'outer ends']


def test_an_error_of_a_listener_that_acts_reaches_the_job(hooks):
    hooks.acts(events.BACKWARD.after)(fail)
    with pytest.raises(ValueError, match='planted'):
        call(lambda: 7, hooks)


def test_a_failed_observer_turns_off_the_others_of_its_patch_but_lets_them_clean_up(hooks):
    seen = []
    hooks.when_observer_fails = lambda: seen.append('told')

    @hooks.observes(events.BACKWARD.during)
    def holds_something(record):
        yield
        seen.append('released')

    hooks.observes(events.BACKWARD.before)(fail)
    hooks.observes(events.BACKWARD.before)(lambda record: seen.append('called'))
    assert [call(lambda: 7, hooks), call(lambda: 8, hooks)] == [7, 8]
    assert seen == ['told', 'released']


@pytest.mark.parametrize('error', [KeyError('upstream'), StopIteration(), SystemExit(3)], ids=repr)
@pytest.mark.parametrize('replacement', [None, ValueError])
def test_an_observer_can_neither_hide_nor_replace_the_jobs_error(hooks, error, replacement):
    @hooks.observes(events.BACKWARD.during)
    def meddle(record):
        try:
            yield
        except BaseException:
            if replacement:
                raise replacement from None

    def upstream():
        raise error

    with pytest.raises(type(error)) as raised:
        call(upstream, hooks)
    assert raised.value is error


def test_a_generator_that_would_never_run_is_refused(hooks):
    def forgotten(record):
        yield

    with pytest.raises(TypeError, match='forgotten must be a generator if, and only if'):
        hooks.observes(events.BACKWARD.after)(forgotten)


@pytest.mark.parametrize(
    'owner, can_be_disabled',
    [(Hooks('run-record'), False), (Patch('timeline', group='convenience', fault='', retire_when=''), True)],
)
def test_a_failed_observer_advises_only_a_name_that_can_be_disabled(owner, can_be_disabled, monkeypatch):
    warnings = []
    monkeypatch.setattr(logger, 'warning', lambda text, **options: warnings.append(text))
    owner.observer(fail)()
    assert ('SWIFT_GUARD_DISABLE' in warnings[0]) == can_be_disabled
