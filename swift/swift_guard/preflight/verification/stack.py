"""Check that all nodes have the same releases, patches and settings, and were given the same job."""

import typing

from swift_guard import settings
from swift_guard.activation import installation
from swift_guard.cluster import identity
from swift_guard.preflight import ascend
from swift_guard.preflight.checks import Check
from swift_guard.preflight.job import Job
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.run import record
from swift_guard.supervision import stack_differences
from swift_guard.upstream import Json


def shareable_flags(job: Job) -> Json:
    """Return the flags that are numbers, switches or choices. Free text could be a path, a prompt or a secret."""
    fields = job.flag_fields
    flags = {}
    for name, value in job.flags.items():
        is_number_or_switch = isinstance(value, (int, float))
        is_choice = isinstance(value, str) and name in fields and _contains_literal(fields[name].type)
        if is_number_or_switch or is_choice:
            flags[name] = value
    return flags


def _contains_literal(annotation: object) -> bool:
    """Return whether a type is a Literal or has one inside it, as `Optional[Literal[...]]` does."""
    if typing.get_origin(annotation) is typing.Literal:
        return True
    return any(_contains_literal(inner) for inner in typing.get_args(annotation))


def describe_node(job: Job, sandbox: Sandbox) -> Json:
    """Return what this node has installed and was told to run.

    The keys must not change, because a node with another release of swift-guard may read them.
    """
    problems = []
    with sandbox.job_environment():
        active_patches = record.active_patches()
        setting_values = settings.values()
        implied_settings = settings.implied_by_fast()
        for check in (*ascend.check_megatron_copies(), *ascend.check_stack()):
            if check.status != 'ok':
                # Even a fault of `doctor` is only a warning here, because the later checks show whether it matters.
                problems.append(Check(check.name, 'warning', check.detail))
    for problem in installation.installation_problems():
        problems.append(Check('installation', 'fault', problem))

    flags = {'command': job.command, 'NPROC_PER_NODE': job.ranks_per_node, 'NNODES': job.nodes, **shareable_flags(job)}
    return {
        'node': identity.node_name(),
        'versions': record.versions(),
        'patches': active_patches,
        'settings': setting_values,
        'implied': implied_settings,
        'flags': flags,
        'doubts': [vars(problem) for problem in problems],
    }


def compare_nodes(nodes: list[Json]) -> list[Json]:
    """Return the `stack` checks as JSON, from each node's result of `describe_node`."""
    fault, warnings = stack_differences.compare(nodes)
    checks = [Check('stack', 'warning', warning.strip()) for warning in warnings]
    if fault:
        checks.append(Check('stack', 'fault', fault.strip()))

    flag_names = set()
    for node in nodes:
        flag_names.update(node['flags'])
    differing_flags = stack_differences.list_differences(nodes, 'flags', flag_names, 'unset')
    if differing_flags:
        message = f'The nodes were given different jobs. Run the same command on every node.\n{differing_flags}'
        checks.append(Check('stack', 'fault', message.strip()))

    for node in nodes:
        for problem in node['doubts']:
            checks.append(Check('stack', problem['status'], f'On {node["node"]}: {problem["detail"]}'))

    if not checks and len(nodes) > 1:
        checks.append(
            Check('stack', 'ok', f'All {len(nodes)} nodes have the same releases, patches, settings and flags.')
        )
    elif not checks:
        checks.append(Check('stack', 'ok', 'No problem was found in the installation.'))
    return [vars(check) for check in checks]
