"""What each node has installed and was told to run."""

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


def public_flags(job: Job) -> Json:
    """Numbers, switches and choices. Free text may be a path, a prompt or a token."""
    fields = job.pipeline.args_class.__dataclass_fields__

    def is_a_choice(kind: object) -> bool:
        return typing.get_origin(kind) is typing.Literal or any(map(is_a_choice, typing.get_args(kind)))

    return {
        name: value
        for name, value in job.flags.items()
        if isinstance(value, (int, float))
        or (name in fields and isinstance(value, str) and is_a_choice(fields[name].type))
    }


def facts(job: Job, sandbox: Sandbox) -> Json:
    with sandbox.own_variables():
        own = {'patches': record.active_patches(), 'settings': settings.values()}
        # The later checks show whether the doctor's doubts matter.
        suspect = (*ascend.check_megatron_copies(), *ascend.check_stack())
        doubts = [{**vars(check), 'status': 'warning'} for check in suspect if check.status != 'ok']
    doubts += [vars(Check('installation', 'fault', problem)) for problem in installation.installation_problems()]
    flags = {'command': job.command, 'NPROC_PER_NODE': job.ranks_per_node, 'NNODES': job.nodes, **public_flags(job)}
    return {'node': identity.node_name(), 'versions': record.versions(), **own, 'flags': flags, 'doubts': doubts}


def judge(nodes: list[Json]) -> list[Json]:
    fault, warnings = stack_differences.between(nodes)
    checks = [Check('stack', 'warning', warning.strip()) for warning in warnings]
    checks += [Check('stack', 'fault', fault.strip())] if fault else []
    if flags := stack_differences.listed(nodes, 'flags', {name for node in nodes for name in node['flags']}, 'unset'):
        checks.append(Check('stack', 'fault', f'The nodes were given different jobs.\n{flags}'.strip()))
    for node in nodes:
        checks += [Check('stack', each['status'], f'On {node["node"]}: {each["detail"]}') for each in node['doubts']]
    sound = Check(
        'stack',
        'ok',
        f'{len(nodes)} nodes have the same releases, patches, settings and flags' if nodes[1:] else 'it fits',
    )
    return [vars(check) for check in checks or [sound]]
