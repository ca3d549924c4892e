"""The patch mechanism, on a small package written for each test."""

import importlib
import sys
import traceback
from textwrap import dedent
from types import ModuleType

import pytest

from swift_guard import settings
from swift_guard.patching import Patch, Versions, one_of, source, status
from swift_guard.patching.importer import SwiftGuardFinder
from swift_guard.patching.versions import release

CORE = """
    def double(x):
        return 2 * x

    class Tools:
        @staticmethod
        def negate(x):
            return -x

        @classmethod
        def label(cls, prefix):
            return prefix + cls.__name__
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    package = tmp_path / 'vendor'
    package.mkdir()
    (package / '__init__.py').write_text('from .core import double')
    (package / 'core.py').write_text(dedent(CORE))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, 'swift', ModuleType('swift'))  # most hooks wait for ms-swift

    def load(*patches):
        load.finder = SwiftGuardFinder(patches)
        monkeypatch.setattr(sys, 'meta_path', [load.finder, *sys.meta_path])
        return importlib.import_module('vendor')

    yield load
    for name in ('vendor', 'vendor.core'):
        sys.modules.pop(name, None)
    source.forget(answers=True)


def new_patch(name):
    return Patch(
        name, group='core', fault='It is wrong.', retire_when='It is right.', versions=Versions('pytest', '1', '99')
    )


@pytest.fixture
def patch():
    return new_patch('example')


def plus_one(original, x):
    return original(x) + 1


def test_a_name_bound_with_from_import_is_the_patched_one(load, patch):
    patch.wraps('vendor.core:double')(plus_one)
    assert load(patch).double(5) == 11


def test_static_and_class_methods_stay_what_they_are(load, patch):
    patch.wraps('vendor.core:Tools.negate')(plus_one)
    patch.wraps('vendor.core:Tools.label')(lambda original, cls, prefix: original(cls, prefix).upper())
    tools = load(patch).core.Tools()
    assert tools.negate(5) == -4
    assert tools.label('my') == 'MYTOOLS'


def test_a_patch_can_be_switched_off_after_import(load, patch, monkeypatch):
    patch.wraps('vendor.core:double')(plus_one)
    vendor = load(patch)
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', 'other, example')
    assert vendor.double(5) == 10
    assert status.of(patch).state == 'off'


def test_a_patch_for_other_versions_does_nothing(load, patch):
    patch.versions = Versions('pytest', '0.1', '0.2')
    patch.wraps('vendor.core:double')(plus_one)
    assert load(patch).double(5) == 10
    assert status.of(patch).state == 'not applicable'


@pytest.mark.parametrize(
    'target, reason',
    [('triple', 'triple does not exist'), ('Tools.label', 'its parameters are (cls, prefix), not (x)')],
)
def test_a_missing_or_changed_target_turns_off_that_patch_alone(load, patch, target, reason):
    patch.wraps(f'vendor.core:{target}', 'vendor.core:Tools.negate')(plus_one)
    other = new_patch('other')
    other.wraps('vendor.core:double')(plus_one)
    vendor = load(patch, other)
    assert vendor.double(5) == 11
    assert not hasattr(vendor.core.Tools.negate, '__wrapped__')
    assert reason in status.of(patch).reason


def test_a_target_that_was_replaced_at_run_time_turns_off_the_whole_patch(load, patch):
    patch.wraps('vendor.core:Tools.negate', 'vendor.core:double')(plus_one)
    patch.after_import('vendor.core')(lambda module: setattr(module, 'double', lambda y: 2 * y))
    assert load(patch).core.Tools.negate(5) == -5
    assert 'its parameters are (y), not (x)' in status.of(patch).reason


def test_the_first_alternative_that_matches_is_used(load, patch):
    alternatives = patch.first_of()
    alternatives.wraps('vendor.core:twice')(plus_one)
    alternatives.wraps('vendor.core:double')(lambda original, x, y: 0)
    alternatives.wraps('vendor.core:double', 'vendor.core:Tools.negate')(plus_one)
    vendor = load(patch)
    assert vendor.double(5) == 11
    assert vendor.core.Tools.negate(5) == -5


@pytest.mark.parametrize('target, is_on', [('vendor.core:triple?', True), ('vendor.core:Tools.label?', False)])
def test_an_optional_target_may_be_missing_but_not_different(load, patch, target, is_on):
    patch.wraps(target)(plus_one)
    assert patch.is_on() == is_on


@pytest.mark.parametrize(
    'places, is_on', [(('vendor.old', 'vendor.core'), True), (('vendor.old', 'vendor.new'), False)]
)
def test_a_needed_name_may_have_moved(load, patch, places, is_on):
    patch.needs = {one_of(*places): 'Tools'}
    assert patch.is_on() == is_on


def test_a_patch_that_is_off_adds_no_frame(load, patch, monkeypatch):
    class Caller:
        def __rmul__(self, other):
            return [frame.name for frame in traceback.extract_stack()]

    def watch(original, x):
        return original(x)

    patch.wraps('vendor.core:double')(watch)
    vendor = load(patch)
    assert 'watch' in vendor.double(Caller())
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', 'example')
    assert 'watch' not in vendor.double(Caller())


def test_a_patch_that_was_off_at_import_leaves_no_wrapper_and_stays_off(load, patch, monkeypatch):
    patch.wraps('vendor.core:double')(plus_one)
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', 'example')
    assert not hasattr(load(patch).double, '__wrapped__')
    monkeypatch.delenv('SWIFT_GUARD_DISABLE')
    assert status.of(patch).reason == 'The patch was off when vendor.core was imported.'


def test_a_setting_may_be_turned_on_after_import(load, patch, monkeypatch):
    patch.setting = (settings.LEAN_HEAD, '1')
    patch.wraps('vendor.core:double')(plus_one)
    vendor = load(patch)
    assert vendor.double(5) == 10
    monkeypatch.setenv(settings.LEAN_HEAD.name, '1')
    assert vendor.double(5) == 11


def test_a_module_imported_before_ms_swift_is_patched_only_then(load, patch, monkeypatch):
    patch.wraps('vendor.core:double')(plus_one)
    monkeypatch.delitem(sys.modules, 'swift')
    core = load(patch).core
    assert not hasattr(core.double, '__wrapped__')
    monkeypatch.setitem(sys.modules, 'swift', ModuleType('swift'))
    load.finder.catch_up()
    assert core.double(5) == 11


def test_import_hooks_run_around_the_module(load, patch):
    events = []
    patch.before_import('vendor')(lambda: events.append('before'))
    patch.after_import('vendor', 'vendor.*')(lambda module: events.append(module.__name__))
    vendor = load(patch)
    assert events == ['before', 'vendor.core', 'vendor']
    assert type(vendor.__loader__).__name__ == 'SourceFileLoader'


def test_rewrapping_restores_a_displaced_wrapper_and_never_doubles_one(load, patch):
    patch.wraps('vendor.core:double')(plus_one)
    core = load(patch).core
    wraps = load.finder.wraps_in_place()
    load.finder.rewrap(wraps)
    assert core.double(5) == 11
    core.double = lambda x: 3 * x
    load.finder.rewrap(wraps)
    assert core.double(5) == 16


def test_vendor_builds_count_as_their_release():
    assert release('0.16.0rc1+abc') == release('0.16') < release('0.16.1')
