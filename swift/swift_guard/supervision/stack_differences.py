"""How nodes differ in their libraries, patches and settings."""

from collections import defaultdict
from collections.abc import Iterable

from swift_guard import settings
from swift_guard.upstream import Json

# These change what a rank computes, or which collectives it enters.
_MUST_AGREE = (
    *(settings.LORA_FLAGS, settings.FUSED_PADDING, settings.STORE_TOKENS, settings.RESUME),
    *(settings.LEAN_HEAD, settings.PRECOMPUTE_REFERENCE, settings.BALANCE, settings.BALANCE_TOKENS),
    settings.SKIP_NON_FINITE,
)
_FOR_ONE_NODE = {'quiet-console'}  # patches that no other node can notice


def listed(answers: list[Json], part: str, names: Iterable[str], absent: str = 'None') -> str:
    """A line for each name whose value in that part of the answers is not the same on all nodes."""
    lines = []
    for name in names:
        nodes: dict[str, dict[str, None]] = defaultdict(dict)
        for answer in answers:
            value = answer.get(part, {}).get(name)
            nodes[absent if value is None else str(value)][answer['node']] = None
        if len(nodes) > 1:
            lines.append(f'  {name}: ' + '; '.join(f'{text} for {", ".join(on)}' for text, on in nodes.items()) + '\n')
    return ''.join(lines)


def between(answers: list[Json]) -> tuple[str | None, list[str]]:
    """What would hang or mislead the job, and what only may."""
    if found := listed(answers, 'settings', (setting.name for setting in _MUST_AGREE)):
        return f'The nodes have different settings. Set these alike on every node.\n{found}', []
    switched = [{**answer, 'patches': dict.fromkeys(answer['patches'], 'on')} for answer in answers]
    patches = sorted({name for answer in answers for name in answer['patches']} - _FOR_ONE_NODE)
    ours = listed(answers, 'versions', ['swift-guard']) + listed(switched, 'patches', patches, 'off')
    libraries = [name for answer in answers[:1] for name in answer['versions'] if name != 'swift-guard']
    others = listed(answers, 'versions', libraries, 'not installed')
    if ours:
        return (
            'The nodes run different patches, and would wait for each other for ever. Install the same releases '
            f'and set the same SWIFT_GUARD_DISABLE on every node.\n{ours}{others}'
        ), []
    doubts = {
        'have different settings': listed(answers, 'settings', settings.values()),
        'run different library versions': others,
    }
    return None, [f'The nodes {words}.\n{lines}' for words, lines in doubts.items() if lines]
