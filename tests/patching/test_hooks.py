"""The patch mechanism, on a small package written for each test."""

import importlib
import sys
from textwrap import dedent

import pytest

from swift_guard import SwiftGuardError
from swift_guard.patching import Patch, Versions, fit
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

    def load(*patches):
        load.finder = SwiftGuardFinder(patches)
        monkeypatch.setattr(sys, 'meta_path', [load.finder, *sys.meta_path])
        return importlib.import_module('vendor')

    yield load
    for name in ('vendor', 'vendor.core'):
        sys.modules.pop(name, None)


@pytest.fixture
def patch():
    return Patch('example', fault='It is wrong.', retire_when='It is right.', versions=Versions('pytest', '1', '99'))


def plus_one(original, x):
    return original(x) + 1


def test_a_name_bound_with_from_import_is_the_patched_one(load, patch):
    patch.wraps('vendor.core:double')(plus_one)
    assert load(patch).double(5) == 11


def test_static_and_class_methods_stay_what_they_are(load, patch):
    patch.wraps('vendor.core:Tools.negate')(plus_one)
    patch.wraps('vendor.core:Tools.label')(lambda original, cls, prefix: original(cls, prefix).upper())
    tools = load(patch).core.Tools()
    assert (tools.negate(5), tools.label('my')) == (-4, 'MYTOOLS')


def test_a_patch_can_be_switched_off_after_import(load, patch, monkeypatch):
    patch.wraps('vendor.core:double')(plus_one)
    vendor = load(patch)
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', 'other, example')
    assert (vendor.double(5), fit.status(patch)[0]) == (10, 'off')


def test_a_patch_for_other_versions_does_nothing(load, patch):
    patch.versions = Versions('pytest', '0.1', '0.2')
    patch.wraps('vendor.core:double')(plus_one)
    assert (load(patch).double(5), fit.status(patch)[0]) == (10, 'not applicable')


@pytest.mark.parametrize(
    'target, reason',
    [('triple', 'it does not exist'), ('Tools.label', r'its parameters are \(cls, prefix\), not \(x\)')],
)
def test_a_missing_or_changed_target_names_the_patch(load, patch, target, reason):
    patch.wraps(f'vendor.core:{target}')(plus_one)
    with pytest.raises(SwiftGuardError, match=f'Patch example cannot change .*{reason}.*SWIFT_GUARD_DISABLE=example'):
        load(patch)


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
    load.finder.rewrap()
    assert core.double(5) == 11
    core.double = lambda x: 3 * x
    load.finder.rewrap()
    assert core.double(5) == 16


def test_vendor_builds_count_as_their_release():
    assert release('0.16.0rc1+abc') == release('0.16') < release('0.16.1')
