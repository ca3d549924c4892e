"""A setting that is on turns on what it requires, and warns if it can have no effect."""

import pytest

from swift_guard.activation import installation
from swift_guard.patches import PATCHES, RETIRED, check_chosen_names
from swift_guard.patching import Patch
from swift_guard.patching.declarations import named

OPT_IN = [patch for patch in PATCHES if patch.setting]
TUNING_VALUES = {
    'SAVE_MEMORY': '7GiB',
    'AUX_LOSS': 'apply',
    'LORA_FLAGS': 'apply',
    'FUSED_PADDING': 'all',
    'STORE_TOKENS': 'always',
    'ENCODING': 'big5',
}


def requirements(patch):
    """Everything that the patch requires, directly or through others."""
    direct = [*map(named, (*patch.requires, *patch.some_jobs_require))] if isinstance(patch, Patch) else []
    return [each for other in direct for each in (other, *requirements(other))]


def turn_on(monkeypatch, patch):
    setting, value = patch.setting
    monkeypatch.setenv(setting.name, value.replace('N', '3'))
    return setting


def cases(of_patch):
    pairs = [(patch, other) for patch in OPT_IN for other in of_patch(patch)]
    return pytest.mark.parametrize('patch, other', pairs, ids=lambda each: each.name)


@cases(requirements)
def test_a_disabled_requirement_is_kept_on(monkeypatch, patch, other):
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', other.name)
    assert not other.is_on()
    setting = turn_on(monkeypatch, patch)
    assert other.is_on()
    assert patch.is_on()
    (warning,) = installation.setting_warnings()
    assert warning.startswith(f'{other.name} stays on although SWIFT_GUARD_DISABLE names it, because {setting.name}=')


@cases(lambda patch: patch.requirements())
def test_an_incompatible_requirement_is_named_with_its_cause(monkeypatch, patch, other):
    setting = turn_on(monkeypatch, patch)
    assert installation.setting_warnings() == []
    monkeypatch.setattr(other, '_incompatibilities', ['swift.x:y does not exist'])
    (warning,) = installation.setting_warnings()
    assert warning.startswith(f'{setting.name}=')
    assert (
        f'{patch.name} is off. The patch needs {other.name}, which is off. {other.name}: swift.x:y does not exist'
        in warning
    )


@pytest.mark.parametrize('patch', OPT_IN, ids=lambda patch: patch.name)
@pytest.mark.parametrize('by_name', [True, False], ids=['by-name', 'all'])
def test_disabling_the_patch_itself_wins_with_a_warning(monkeypatch, patch, by_name):
    turn_on(monkeypatch, patch)
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', patch.name if by_name else 'all')
    (warning,) = installation.setting_warnings()
    assert f'has no effect: the patch {patch.name} is off. SWIFT_GUARD_DISABLE names it.' in warning


@pytest.mark.parametrize('patch', [patch for patch in PATCHES if patch.tuned_by], ids=lambda patch: patch.name)
def test_a_setting_that_tunes_a_patch_that_is_off_gets_a_warning(monkeypatch, patch):
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', patch.name)
    assert installation.setting_warnings() == []
    (setting,) = patch.tuned_by
    short_name = setting.name.removeprefix('SWIFT_GUARD_')
    monkeypatch.setenv(setting.name, {**TUNING_VALUES, 'LEFTOVERS': 'keep'}.get(short_name, '77'))
    (warning,) = installation.setting_warnings()
    assert warning.startswith(setting.name)


def test_a_retired_name_is_still_accepted(monkeypatch):
    monkeypatch.setenv('SWIFT_GUARD_DISABLE', 'old-fix')
    with pytest.raises(RuntimeError, match='is not a patch'):
        check_chosen_names()
    monkeypatch.setitem(RETIRED, 'old-fix', 'Upstream has fixed it.')
    check_chosen_names()
