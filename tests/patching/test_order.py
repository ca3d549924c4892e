"""Wherever two patches meet, a list in order.py says which is outside."""

from collections import defaultdict

from swift_guard import activation
from swift_guard.activation import installation
from swift_guard.patches import ALWAYS, PATCHES
from swift_guard.patching import events, order
from swift_guard.upstream import TRAINER

HOOK_SETS = [*PATCHES, *ALWAYS]


def shared(places_of):
    names = defaultdict(set)
    for hooks in HOOK_SETS:
        for place in places_of(hooks):
            names[place].add(hooks.name)
    return {place: sorted(of_a_place) for place, of_a_place in names.items() if len(of_a_place) > 1}


def listed(lists):
    return {place: sorted(names) for place, names in lists.items()}


def test_each_event_lists_exactly_its_listeners():
    assert listed(order.OF_EVENTS) == shared(lambda hooks: [event.name for event in hooks.events()])


def test_each_shared_target_lists_exactly_its_patches():
    assert listed(order.OF_TARGETS) == shared(lambda hooks: hooks.targets())


def test_train_step_has_at_most_four_wrappers():
    target = f'{TRAINER}.train_step'
    wrappers = [event for event in events.ALL if target in event.targets]
    wrappers += [hooks for hooks in HOOK_SETS if target in hooks.targets()]
    assert 0 < len(wrappers) <= 4


def test_each_named_patch_exists():
    names = {hooks.name for hooks in HOOK_SETS}
    for patch in PATCHES:
        assert {*patch.requires, *patch.some_jobs_require, *patch.helped_by} <= names, patch.name


def test_the_patches_are_loaded_before_any_module_that_they_change():
    modules = {module for hooks in installation.hook_sets() for module in hooks.watched_modules()}
    assert [module for module in modules if not activation.may_be_patched(module)] == []
