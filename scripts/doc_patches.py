"""Render the parts of the manual that come from the patches' declarations. Each function returns lines of Markdown."""

from collections.abc import Iterable

from scripts.doc_sections import code_list, collapsed, table
from scripts.locations import regression_test_of, source_of
from swift_guard.patches import ALWAYS, AREAS, PATCHES
from swift_guard.patching import Hooks, Patch, events, order
from swift_guard.patching.listening import Event
from swift_guard.patching.names import spelled_out
from swift_guard.patching.profiles import GROUPS

AREA_TITLES = {
    'device': 'Device placement',
    'data': 'Datasets',
    'attention': 'Attention',
    'gradients': 'Gradients and the optimizer',
    'dpo': 'DPO and KTO',
    'methods': 'Training methods',
    'flags': 'Flags',
    'evaluation': 'Evaluation',
    'lora': 'LoRA',
    'checkpoint': 'Checkpoints and resuming',
    'models': 'Single models',
    'supervise': 'Hangs, crashes and preemption',
    'launcher': 'The launcher',
    'speed': 'Speed and memory',
    'releases': 'Releases that do not work together',
    'pace': 'Throughput and slow ranks',
}


def patches_page() -> list[str]:
    """Render patches.md: an index, one entry for each patch, and the events."""
    lines = [
        '# Patches',
        '',
        'This page describes the fault that each patch fixes. `swift-guard patches` shows which patches are on in your',
        'environment. You can [choose which patches run](deploy.md#choose-which-patches-run), and',
        '`SWIFT_GUARD_DISABLE=all` gives you unpatched ms-swift.',
        '',
        *_index(),
    ]
    for area, patches in AREAS.items():
        lines += ['', f'## {AREA_TITLES[area]}']
        for patch in patches:
            lines += ['', *_patch_entry(patch)]
    return [*lines, '', *_events_section()]


def _index() -> list[str]:
    """Render a table that links to each patch's entry, by area."""
    rows = []
    for area, patches in AREAS.items():
        links = [f'[{patch.name}](#{patch.name})' for patch in patches]
        rows.append([AREA_TITLES[area], ', '.join(links)])
    return table(['Area', 'Patches'], rows)


def _patch_entry(patch: Patch) -> list[str]:
    """Render one patch's heading, its fault and a list of facts."""
    links = f'[Source](../{source_of(patch.name)}), [test](../{regression_test_of(patch.name)})'
    if patch.report:
        links += f', [bug report]({patch.report})'

    facts = [links, f'Group: `{patch.group}`', f'Applies to: `{patch.versions}`']
    if patch.setting:
        setting, value = patch.setting
        facts.append(f'Turned on by: `{setting.name}={value}`')
    facts += _dependency_facts(patch)
    facts.append(f'Can be retired when: {patch.retire_when}')
    facts += _upstream_facts(patch)
    return [f'### {patch.name}', '', patch.fault, '', *(f'- {fact}' for fact in facts)]


def _dependency_facts(patch: Patch) -> list[str]:
    """Return a sentence for each other patch that this patch depends on."""
    dependencies = {
        'Requires': patch.requires,
        'Some jobs require': patch.some_jobs_require,
        'Does more with': patch.helped_by,
    }
    facts = []
    for title, reasons in dependencies.items():
        for other, reason in reasons.items():
            facts.append(f'{title} `{other}`: {reason.removesuffix(".")}.')
    return facts


def _upstream_facts(patch: Patch) -> list[str]:
    """Return the lists of upstream's names that the patch changes or depends on."""
    names_by_title = {
        'Changes': [*patch.targets(), *spelled_out(patch.swaps)],
        'Listens to the events': [event.name for event in patch.events()],
        'On only if this code matches a tested release': spelled_out(patch.fault_in),
        'On only if this name is missing': spelled_out(patch.restores),
    }
    facts = []
    for title, names in names_by_title.items():
        # A name that ends in "?" exists only in some releases.
        required = [name for name in dict.fromkeys(names) if not name.endswith('?')]
        if required:
            facts.append(f'{title}: {code_list(required)}')
    return facts


def _events_section() -> list[str]:
    """Render the table of events, with each event's listeners in the order in which they run."""
    rows = [[f'`{event.name}`', event.meaning, _listeners_of(event)] for event in events.ALL]
    return [
        '## Events',
        '',
        'An [event](architecture.md#events-observers-and-the-run-state) is a point in a job that patches listen to.',
        'The first listener begins first and ends last. Listeners in italics only observe.',
        '',
        *table(['Event', 'Meaning', 'Listeners'], rows),
    ]


def _listeners_of(event: Event) -> str:
    """Return the names of the patches that listen to an event, outermost first, with observers in italics."""
    declared_order = order.OF_EVENTS.get(event.name, ())
    listening = [hooks for hooks in (*PATCHES, *ALWAYS) if event in hooks.events()]
    listening.sort(key=lambda hooks: order.position(declared_order, hooks.name))

    names = []
    for hooks in listening:
        if _acts_on(hooks, event):
            names.append(hooks.name)
        else:
            names.append(f'*{hooks.name}*')
    return ', '.join(names)


def _acts_on(hooks: Hooks, event: Event) -> bool:
    """Return whether a patch has a listener for the event that may change the job."""
    listeners = [wrap.listener for wrap in hooks.wrapped if wrap.listener]
    return any(listener.moment.event is event and not listener.only_observes for listener in listeners)


def groups_table() -> list[str]:
    return table(['Group', 'Content'], [[f'`{group}`', content] for group, content in GROUPS.items()])


def stops_job_table() -> list[str]:
    return _effects_table('stops_job', 'When it stops the job')


def deletes_table() -> list[str]:
    return _effects_table('deletes', 'What it deletes')


def changes_numbers_table() -> list[str]:
    return _effects_table('changes_numbers', 'What changes')


def _effects_table(field: str, column: str) -> list[str]:
    """Render a table of the patches that declare `field`, with that field's text under the heading `column`."""
    rows = []
    for patch in _patches_by_group():
        effect = getattr(patch, field)
        if effect:
            rows.append([_link(patch), patch.group, effect])
    return table(['Patch', 'Group', column], rows)


def plugin_contract() -> list[str]:
    """Render what each patch changes for a plugin, and then name the patches that change nothing for it."""
    rows = []
    without_contract = []
    for patch in _patches_by_group():
        if not patch.contract:
            without_contract.append(patch.name)
        for name, difference in patch.contract.items():
            rows.append([_link(patch), f'`{name}`', difference])

    lines = [
        *table(['Patch', 'Function or object', 'What differs'], rows),
        '',
        'The other patches add no call, and change no argument type or return type that a plugin can see. They only',
        f'check, warn or correct values: {code_list(without_contract)}.',
    ]
    return collapsed(f'All {len(rows)} differences', lines)


def _patches_by_group() -> Iterable[Patch]:
    groups = list(GROUPS)
    return sorted(PATCHES, key=lambda patch: groups.index(patch.group))


def _link(patch: Patch) -> str:
    return f'[`{patch.name}`](patches.md#{patch.name})'
