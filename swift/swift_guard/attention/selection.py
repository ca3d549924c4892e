"""Probe attention on every device, and make all ranks agree on one backend for the job.

The agreement goes in rounds. In each round, every rank probes the same backend on its own device and receives the
results of all nodes. All ranks decide from the same results, so they all choose the same backend or all raise.

The first round tests the requested backend. Further rounds test the fallbacks, if the requested backend has failed on a
node, or if Transformer Engine has chosen different backends on different nodes.
"""

import os
from collections import defaultdict
from dataclasses import dataclass

from swift_guard.attention import backends
from swift_guard.attention.geometry import Geometry
from swift_guard.attention.probe import Probe, Result, combine_device_results
from swift_guard.cluster import identity
from swift_guard.cluster.barrier import Barrier, open_barrier
from swift_guard.device import get_device
from swift_guard.errors import SwiftGuardError

_FALLBACKS = ('flash_2', 'fused')  # in order of preference


@dataclass
class Choice:
    """The backend that the ranks have agreed on. The field names are keys in swift_guard.json."""

    backend: str
    fell_back: bool  # whether the job must switch from the requested backend to `backend`
    results: list[Result]  # of every node, for every backend that was tried


class Selection:
    """One rank's part in choosing the backend.

    The constructor starts the probe of the requested backend, which runs while the rank does other work.
    """

    def __init__(self, requested: str, geometry: Geometry) -> None:
        self.requested = requested
        self.geometry = geometry
        self._local_results: list[Result] = []  # of this rank's device
        self._first_probe = Probe(requested, geometry, get_device())

    def cancel(self) -> None:
        """Stop the first probe, for a job that ends before it calls `agree`."""
        self._first_probe.cancel()

    def agree(self) -> Choice:
        """Return the backend for the job, or raise if none works. Every rank must call this."""
        with open_barrier('attention') as barrier:
            results = self._exchange(barrier, self._first_probe.result())
            works_on_every_node = all(self._permits_requested_backend(result) for result in results)

            # For `flash` and `auto`, Transformer Engine chooses on each node, and the nodes can differ.
            passed_backends = {result['backend'] for result in results if result['status'] == 'passed'}
            if works_on_every_node and len(passed_backends) <= 1:
                backend = next(iter(passed_backends), self.requested)
                return Choice(backend, fell_back=False, results=results)

            for fallback in self._allowed_fallbacks():
                fallback_results = self._exchange(barrier, self._probe_fallback(fallback))
                results += [result for result in fallback_results if result not in results]
                if all(_found_no_problem(result) for result in fallback_results):
                    return Choice(fallback, fell_back=True, results=results)

            if works_on_every_node:
                # The nodes have no backend in common, but each has one that works. So each keeps its own.
                return Choice(self.requested, fell_back=False, results=results)
            raise SwiftGuardError(self._describe_failure(results))

    def _is_pinned(self) -> bool:
        """Return whether the user has asked for one version of flash attention, such as `flash_3`."""
        return self.requested in backends.FLASH_FLAGS

    def _allowed_fallbacks(self) -> tuple[str, ...]:
        if self._is_pinned():
            return ()
        return _FALLBACKS

    def _permits_requested_backend(self, result: Result) -> bool:
        """Return whether a node's result from the first round lets the job keep the requested backend."""
        if result['status'] == 'unavailable':
            # In latent attention, Megatron may pad the values to the size of the keys. The job can then use a backend
            # that rejects the probe's unequal sizes.
            return self.geometry.key_size != self.geometry.value_size
        return _found_no_problem(result)

    def _exchange(self, barrier: Barrier, local_result: Result) -> list[Result]:
        """Share this device's result with all ranks, and return one result per node."""
        self._local_results.append(local_result)
        return barrier.decide(local_result, _combine_by_node)

    def _probe_fallback(self, backend: str) -> Result:
        """Return this device's result for a fallback. Start a probe only if the result is not known already."""
        for result in self._local_results:
            if result['backend'] == backend:
                return result

        variable = backends.FAMILY_VARIABLES[backends.family(backend)]
        if os.environ.get(variable) == '0':
            detail = f'is forbidden by {variable}=0'
            return Result(node=identity.node_name(), backend=backend, status='unavailable', detail=detail)

        return Probe(backend, self.geometry, get_device()).result()

    def _describe_failure(self, results: list[Result]) -> str:
        """Return the error message for a job that has no usable backend."""
        if self._is_pinned():
            headline = (
                f'--attention_backend {self.requested} failed its probe (a test of the kernel before training). '
                'swift-guard does not switch away from a version that you have asked for. Repair that version as '
                'described below, or pass --attention_backend flash to allow a fallback.'
            )
        else:
            headline = 'No attention backend works on every node.'
        return f'{headline}\n{describe_results(results)}'


def _found_no_problem(result: Result) -> bool:
    """Return whether the probe passed or could not run. A probe that cannot run must not stop a healthy job."""
    return result['status'] in ('passed', 'skipped')


def _combine_by_node(device_results: list[Result]) -> list[Result]:
    """Return one result per node, given one result per rank in rank order."""
    results_by_node = defaultdict(list)
    for result in device_results:
        results_by_node[result['node']].append(result)
    return [combine_device_results(results) for results in results_by_node.values()]


def describe_results(results: list[Result]) -> str:
    """Return indented lines that say what happened on which nodes, and how to repair each broken backend."""
    nodes_by_outcome = defaultdict(list)
    broken_backends = []
    for result in results:
        backend = result['backend']
        nodes_by_outcome[f'{backend} {result["detail"]}'].append(result['node'])
        if not _found_no_problem(result) and backend not in broken_backends:
            broken_backends.append(backend)

    lines = []
    for outcome, nodes in nodes_by_outcome.items():
        lines.append(f'  On {", ".join(nodes)}: {outcome}.')
    for backend in broken_backends:
        lines.append(f'  To fix {backend}, {backends.remedy(backend)}.')
    lines.append(
        f'  This node has {backends.describe_versions()}. '
        'To check a node without starting a job, run `swift-guard doctor`.'
    )
    return '\n'.join(lines)
