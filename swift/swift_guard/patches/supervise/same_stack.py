from collections import defaultdict
from collections.abc import Callable

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster import identity, node_facts
from swift_guard.device.accelerator import local_rank
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import Json, Original, Pipeline, T

PATCH = Patch(
    fault='Nodes that run different library versions, patches or settings start anyway, and then hang or diverge.',
    retire_when='ms-swift compares its nodes.',
)
# These change what a rank computes, or which collectives it enters.
_MUST_AGREE = (
    *(settings.LORA_FLAGS, settings.FUSED_PADDING, settings.STORE_TOKENS, settings.RESUME),
    *(settings.LEAN_HEAD, settings.PRECOMPUTE_REFERENCE),
)


@PATCH.wraps('swift.pipelines.base:SwiftPipeline.main')
def compare_nodes(original: Original[T], self: Pipeline) -> T:
    if local_rank() == 0:
        with node_facts.answers() as answers:
            _compare(answers)
    return original(self)


def _compare(answers: list[Json]) -> None:
    _compare_settings(answers)
    patches = sorted({name for answer in answers for name in answer['patches']})
    ours = _differences(answers, ['swift-guard'], lambda answer, name: answer['versions'][name])
    ours += _differences(answers, patches, lambda answer, name: 'on' if name in answer['patches'] else 'off')
    libraries = [name for answer in answers[:1] for name in answer['versions'] if name != 'swift-guard']
    others = _differences(answers, libraries, lambda answer, name: answer['versions'].get(name) or 'not installed')
    if ours:
        raise SwiftGuardError(
            'The nodes run different patches, and would wait for each other for ever. Install the same releases '
            f'and set the same SWIFT_GUARD_DISABLE on every node.\n{ours}{others}'
        )
    if others and identity.is_rank_zero():
        logger.warning(f'The nodes run different library versions.\n{others}')


def _compare_settings(answers: list[Json]) -> None:
    def differences(names: list[str]) -> str:
        return _differences(answers, names, lambda answer, name: str(answer.get('settings', {}).get(name)))

    if found := differences([setting.name for setting in _MUST_AGREE]):
        raise SwiftGuardError(f'The nodes have different settings. Set these alike on every node.\n{found}')
    if identity.is_rank_zero() and (found := differences(list(settings.values()))):
        logger.warning(f'The nodes have different settings.\n{found}')


def _differences(answers: list[Json], names: list[str], value_of: Callable[[Json, str], str]) -> str:
    lines = []
    for name in names:
        nodes: dict[str, dict[str, None]] = defaultdict(dict)
        for answer in answers:
            nodes[value_of(answer, name)][answer['node']] = None
        if len(nodes) > 1:
            lines.append(f'  {name}: ' + '; '.join(f'{text} for {", ".join(on)}' for text, on in nodes.items()) + '\n')
    return ''.join(lines)
