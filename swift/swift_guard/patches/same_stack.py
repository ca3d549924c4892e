from collections import defaultdict
from collections.abc import Callable
from typing import Any

from swift_guard.cluster import identity, roll_call
from swift_guard.device.accelerator import local_rank
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.patching import Patch

PATCH = Patch(
    'same-stack',
    fault='Nodes that run different library versions or different patches start anyway, and then hang or diverge.',
    retire_when='ms-swift compares its nodes.',
)


@PATCH.wraps('swift.pipelines.base:SwiftPipeline.main')
def compare_nodes(original: Callable[..., Any], self: Any) -> Any:
    if local_rank() == 0:
        with roll_call.answers() as answers:
            _compare(answers)
    return original(self)


def _compare(answers: list[dict[str, Any]]) -> None:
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


def _differences(answers: list[dict[str, Any]], names: list[str], value_of: Callable[[Any, str], str]) -> str:
    lines = []
    for name in names:
        nodes: dict[str, dict[str, None]] = defaultdict(dict)
        for answer in answers:
            nodes[value_of(answer, name)][answer['node']] = None
        if len(nodes) > 1:
            lines.append(
                f'  {name}: ' + '; '.join(f'{value} for {", ".join(on)}' for value, on in nodes.items()) + '\n'
            )
    return ''.join(lines)
