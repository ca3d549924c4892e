"""Probe on every device, and settle on one attention backend for the whole job."""

import os
from collections import defaultdict
from dataclasses import dataclass

from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.attention.probe import Probe, Result, on_one_node
from swift_guard.cluster import identity
from swift_guard.cluster.barrier import Meeting, meet
from swift_guard.device import get_device
from swift_guard.errors import SwiftGuardError

FALLBACKS = ('flash_2', 'fused')


@dataclass
class Choice:
    backend: str
    fell_back: bool
    results: list[Result]


class Selection:
    """Starts this device's first probe, which runs while the rank does other work."""

    def __init__(self, requested: str, geometry: Geometry) -> None:
        self.requested, self.geometry = requested, geometry
        self._own_results: list[Result] = []
        self._first_probe = Probe(requested, geometry, get_device())

    def cancel(self) -> None:
        self._first_probe.cancel()

    def agree(self) -> Choice:
        """Every rank calls this, and gets the same choice or the same error."""
        with meet('attention') as meeting:
            first = self._round(meeting, None)
            chosen = {result['backend'] for result in first if result['status'] == 'passed'}
            first_round_passed = all(self._allows_request(result) for result in first)
            if first_round_passed and len(chosen) <= 1:
                return Choice(chosen.pop() if chosen else self.requested, False, first)

            results = list(first)
            pinned = self.requested in backends.FLASH_FLAGS
            for backend in () if pinned else FALLBACKS:
                latest = self._round(meeting, backend)
                results += [result for result in latest if result not in results]
                if all(result['status'] in ('passed', 'skipped') for result in latest):
                    return Choice(backend, True, results)
            if first_round_passed:  # each node has a backend that works, though they share none
                return Choice(self.requested, False, results)
            if pinned:
                headline = f'--attention_backend {self.requested} failed its probe, and a pinned version is never '
                headline += 'replaced. Fix it, or pass --attention_backend flash to allow a fall-back.'
            else:
                headline = 'No attention backend works on every node.'
            raise SwiftGuardError(f'{headline}\n{describe(results)}')

    def _allows_request(self, result: Result) -> bool:
        # Megatron may pad latent attention's values to the key size, and so reach a backend that the probe cannot.
        reshaped = self.geometry.key_size != self.geometry.value_size
        return result['status'] in ('passed', 'skipped') or (result['status'] == 'unavailable' and reshaped)

    def _round(self, meeting: Meeting, backend: str | None) -> list[Result]:
        own = self._try(backend) if backend else self._first_probe.result()
        self._own_results.append(own)
        return meeting.decide(own, _by_node)

    def _try(self, backend: str) -> Result:
        for result in self._own_results:
            if result['backend'] == backend:
                return result
        switch = backends.SWITCHES[backends.family(backend)]
        if os.environ.get(switch) == '0':
            detail = f'is forbidden by {switch}=0'
            return {'node': identity.node_name(), 'backend': backend, 'status': 'unavailable', 'detail': detail}
        return Probe(backend, self.geometry, get_device()).result()


def _by_node(results: list[Result]) -> list[Result]:
    nodes = defaultdict(list)
    for result in results:
        nodes[result['node']].append(result)
    return [on_one_node(devices) for devices in nodes.values()]


def describe(results: list[Result]) -> str:
    """What happened where, a line each, and how to fix each backend that did not pass."""
    nodes = defaultdict(list)
    for result in results:
        nodes[f'{result["backend"]} {result["detail"]}'].append(result['node'])
    broken = dict.fromkeys(result['backend'] for result in results if result['status'] in ('failed', 'unavailable'))
    lines = [f'  On {", ".join(names)}: {outcome}.' for outcome, names in nodes.items()]
    lines += [f'  To fix {backend}, {backends.remedy(backend)}.' for backend in broken]
    lines.append(f'  This node has {backends.stack()}. `swift-guard doctor` checks a node without starting a job.')
    return '\n'.join(lines)
