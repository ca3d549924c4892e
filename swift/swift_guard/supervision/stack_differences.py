"""Compare the software stacks of the nodes: their library versions, patches and settings.

The functions take a list with the facts of each rank or node. The facts are a dict with the keys `node`, `versions`,
`patches`, `settings` and `implied`. The facts from older releases lack `implied`.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from swift_guard import settings
from swift_guard.upstream import Json

# These settings change what a rank computes, or which collectives it enters.
_SETTINGS_THAT_MUST_AGREE: tuple[settings.Setting[Any], ...] = (
    settings.LORA_FLAGS,
    settings.AUX_LOSS,
    settings.FUSED_PADDING,
    settings.STORE_TOKENS,
    settings.RESUME,
    settings.MERGE,
    settings.FAST,
    *settings.speed_options(),
    settings.BALANCE_TOKENS,
    settings.SKIP_NON_FINITE,
)
_PATCHES_THAT_MAY_DIFFER = {'quiet-console'}  # no other node can notice them


class Differences(NamedTuple):
    error: str | None  # a difference that would make the job hang or train wrongly
    warnings: list[str]  # differences that may be harmless


def compare(answers: list[Json]) -> Differences:
    """Compare the versions, patches and settings that each rank has published. Return the error or the warnings."""
    required_settings = list_differences(answers, 'settings', [setting.name for setting in _SETTINGS_THAT_MUST_AGREE])
    if not required_settings:
        required_settings = _list_differently_implied(answers)
    if required_settings:
        error = f'The nodes have different settings. Set each of these to one value on all nodes.\n{required_settings}'
        return Differences(error, [])

    patches = list_differences(answers, 'versions', ['swift-guard']) + _list_different_patches(answers)
    libraries = _list_different_libraries(answers)
    if patches:
        error = (
            'The nodes run different patches, so they could wait for each other forever. Install the same releases '
            'and set the same SWIFT_GUARD_PROFILE, SWIFT_GUARD_ENABLE and SWIFT_GUARD_DISABLE on every node.\n'
            f'{patches}{libraries}'
        )
        return Differences(error, [])

    warnings = []
    other_settings = list_differences(answers, 'settings', settings.values())
    if other_settings:
        warnings.append(
            f'The nodes have different settings.\n{other_settings}'
            'The job continues. If the difference is not intended, set the same values on every node.'
        )
    if libraries:
        warnings.append(
            f'The nodes run different library versions.\n{libraries}'
            'The job continues. If the difference is not intended, install the same versions on every node.'
        )
    return Differences(None, warnings)


def list_differences(answers: list[Json], part: str, names: Iterable[str], absent: str = 'None') -> str:
    """Return one line for each name whose value differs between the nodes, or '' if all values agree.

    `part` is the key of the facts under which the names are looked up. `absent` is shown for a missing value. A line
    looks like this:

        flash-attn: not installed for node 0 (gpu-16); 2.7.0 for node 1 (gpu-17)
    """
    lines = []
    for name in names:
        nodes_by_value: dict[str, list[str]] = defaultdict(list)
        for facts in answers:
            value = facts.get(part, {}).get(name)
            value_text = absent if value is None else str(value)
            nodes_by_value[value_text].append(facts['node'])
        if len(nodes_by_value) <= 1:
            continue

        clauses = []
        for value_text, nodes in nodes_by_value.items():
            unique_nodes = dict.fromkeys(nodes)  # every rank of a node names that node
            clauses.append(f'{value_text} for {", ".join(unique_nodes)}')
        lines.append(f'  {name}: {"; ".join(clauses)}\n')
    return ''.join(lines)


def _list_differently_implied(answers: list[Json]) -> str:
    """Return one line for each speed option that some nodes set, and that others get through SWIFT_GUARD_FAST=1.

    The values are equal, but an option that is only implied stays off in more jobs.
    """
    sources = []
    for facts in answers:
        implied = dict.fromkeys(facts.get('implied', ()), f'left to {settings.FAST.name}')
        sources.append({'node': facts['node'], 'implied': implied})
    return list_differences(sources, 'implied', [setting.name for setting in settings.speed_options()], absent='set')


def _list_different_patches(answers: list[Json]) -> str:
    """Return one line for each patch that is on for some nodes and off for others."""
    patch_names: set[str] = set()
    patch_states = []
    for facts in answers:
        patch_names.update(facts['patches'])
        patch_states.append({'node': facts['node'], 'patches': dict.fromkeys(facts['patches'], 'on')})
    return list_differences(patch_states, 'patches', sorted(patch_names - _PATCHES_THAT_MAY_DIFFER), absent='off')


def _list_different_libraries(answers: list[Json]) -> str:
    """Return one line for each library, other than swift-guard, whose version differs between the nodes."""
    if not answers:
        return ''
    libraries = [name for name in answers[0]['versions'] if name != 'swift-guard']
    return list_differences(answers, 'versions', libraries, absent='not installed')
