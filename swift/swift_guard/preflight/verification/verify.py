"""A verification, from the stack to the gradients. Every node takes the same steps, and ends with the same checks."""

import base64
import contextlib
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard import SwiftGuardError
from swift_guard.checkpoints.space import require_writable
from swift_guard.cluster import identity
from swift_guard.device import local_rank
from swift_guard.preflight.checks import Check, NotChecked, passed
from swift_guard.preflight.job import Job
from swift_guard.preflight.planning import plan
from swift_guard.preflight.rehearsal import agreement, miniature, sample, step, training
from swift_guard.preflight.rehearsal.ranks import Ranks
from swift_guard.preflight.sandbox import PLUGINS, Sandbox
from swift_guard.preflight.verification import cluster, devices, network, peer, stack
from swift_guard.run import record
from swift_guard.upstream import Json, Pipeline

CANNOT_SHOW = 'real memory use, faults that need the real sizes, or the real weights and the rest of the data'
_IN_BF16 = {'torch_dtype': 'bfloat16', 'bf16': True, 'cross_entropy_loss_fusion': True}
_ROUTED_ALIKE = 32  # roundings, in a router's scores


def _examine(pipeline: Pipeline, job: Job) -> Json:
    place = {'node': identity.node_name(), 'local_rank': local_rank()}
    return {**place, **devices.examine(pipeline, job['attention_backend']), **network.examine(job.ranks_per_node)}


def _judge_hardware(nodes: list[list[Json]]) -> Json:
    ranks = [rank for node in nodes for rank in node]
    checks = [*devices.judge(ranks), *network.judge(ranks)]
    return {'checks': [vars(check) for check in checks], 'devices': sorted({rank['device'] for rank in ranks})}


def _references(jobs: step.Step, sandbox: Sandbox) -> Json:
    """On this node's CPU: the step in fp32, in bf16 to see what rounding does to it, and in transformers."""
    routes = sandbox.folder / 'routes.npy'

    def run(job: Job, name: str, routes: Path = routes, **options: Any) -> Json:
        work = partial(step.observe, routes=routes, **options)
        return Ranks(sandbox).run(job.changed(output_dir=str(sandbox.folder / name)), work)[0]

    try:
        exact = run(jobs.reference, 'fp32')
        rounded = run(jobs.reference.changed(**_IN_BF16), 'bf16', within=_ROUTED_ALIKE * agreement.BF16)
        plain = peer.job_for(jobs.reference)
        other = {'obstacle': 'its loss is not one of tokens'}
        other = run(plain, 'plain', routes=sandbox.folder / 'unused.npy', then=peer.repeat) if plain else other
    except SwiftGuardError as error:
        raise NotChecked(f'The reference, one CPU rank with the shrunken model, does not train. {error}') from None
    routed = base64.b64encode(routes.read_bytes()).decode()
    return {'exact': exact, 'rounded': rounded, 'routes': routed, 'transformers': vars(peer.judge(other))}


def _by_outcome(nodes: list[tuple[str, Json]]) -> list[Json]:
    failed = defaultdict(list)
    for node, check in nodes:
        if check['status'] == 'fault':
            failed[check['detail']].append(node)
    faults = [
        Check('kernels', 'fault', f'One rank alone on {", ".join(on[:4])}: {detail}') for detail, on in failed.items()
    ]
    return [vars(each) for each in faults[:4]] or [
        {**nodes[0][1], 'detail': f'alone on each node, {nodes[0][1]["detail"]}'}
    ]


def _compare(small: miniature.Miniature, nodes: cluster.Cluster, folder: Path, rounding: float) -> Iterator[Check]:
    sandbox, subject = nodes.sandbox, "one rank in fp32 on node 0's CPU"
    jobs = step.make(small, sandbox.folder)
    wanted = nodes.of_node_0(partial(_references, jobs, sandbox))
    yield Check(**wanted['transformers'])
    (routes := sandbox.folder / 'routes.npy').write_bytes(base64.b64decode(wanted['routes']))
    tolerances = agreement.Tolerances.derived(wanted['rounded'], wanted['exact'], rounding)
    observe = partial(step.observe, routes=routes, within=_ROUTED_ALIKE * rounding)

    def judged(name: str, seen: Json) -> Json:
        same_rule = jobs.together['optimizer'] == jobs.reference['optimizer']
        return vars(agreement.check(name, subject, seen, wanted['exact'], tolerances, updates=same_rule))

    if small.job.world_size > 1:
        alone = judged('kernels', nodes.run_on_each_node(jobs.alone, observe))
        yield from (Check(**each) for each in nodes.decide([identity.node_name(), alone], _by_outcome))
    together = jobs.together.changed(output_dir=str(folder / 'step'))
    seen = nodes.run(together, partial(observe, balanced=jobs.balanced))[0]
    yield (layout := Check(**nodes.of_node_0(partial(judged, 'layout', seen))))
    if jobs.balanced:
        yield step.balance_check(seen, layout)


class Verification:
    def __init__(self, given: Job, sandbox: Sandbox, tell: Callable[[str], None]) -> None:
        self._given, self._sandbox, self._tell = given, sandbox, tell
        self._checks: list[Check] = []
        self._doing = 'start'
        self._leftovers = contextlib.ExitStack()
        self._report: Json = {'faults': [], 'warnings': [], 'changed': [], 'devices': []}

    def _begin(self, check: str, words: str) -> None:
        self._doing = check
        self._tell(f'{words}...')

    def _scratch(self, nodes: cluster.Cluster) -> Path:
        """A folder on the output's file system. It goes when every node's ranks have, with what was made above it."""
        require_writable(output_dir := self._given['output_dir'] or 'megatron_output')
        path = Path(output_dir).expanduser().absolute()
        existing = next(each for each in (path, *path.parents) if each.exists())
        folder = Path(nodes.of_node_0(lambda: str(existing / f'.swift_guard_verify_{uuid.uuid4().hex}')))
        self._leftovers.callback(_remove, folder, [each for each in folder.parents if not each.exists()])
        return folder

    def _shrink(self, nodes: cluster.Cluster) -> miniature.Miniature | None:
        checked = plan.check(self._given, self._sandbox)
        faults = nodes.decide([vars(fault) for fault in checked.faults], partial(max, key=len))
        checked.warnings = [each for each in checked.warnings if not each.startswith('MASTER_ADDR')]  # they have met
        self._report.update(faults=faults, warnings=checked.warnings)
        if faults:
            return None
        rows = sample.Sample(**nodes.of_node_0(lambda: vars(sample.take(checked.job, self._sandbox, quoting=False))))
        small = miniature.make(checked, rows, self._given.world_size, self._sandbox, for_kernels=True)
        checked.warnings += rows.warnings
        self._report.update(
            changed=small.changes, model_type=small.job['model_type'], precision=small.job['torch_dtype']
        )
        nodes.variables = small.variables
        return small

    def _take_the_steps(self, nodes: cluster.Cluster) -> None:
        checks = self._checks
        checks += [Check(**each) for each in nodes.decide(stack.facts(self._given, self._sandbox), stack.judge)]
        self._begin('model', 'Shrinking the model')
        if not passed(checks) or not (small := self._shrink(nodes)):
            return
        job, folder = small.job, self._scratch(nodes)
        self._begin('devices', f'Trying the devices and the network of {job.world_size} ranks')
        found = nodes.decide(nodes.run(job, partial(_examine, job=job)), _judge_hardware)
        self._report['devices'] = found['devices']
        checks += [Check(**each) for each in found['checks']]
        if not passed(checks):
            return
        if all(check.status == 'ok' for check in checks if check.name == 'attention'):
            nodes.patches_off = ('attention-probe',)  # each run would repeat it
        exact_cpu = nodes.on_cpu and job['torch_dtype'] == 'float32'
        rounding = agreement.ROUNDING_OF_A_CPUS_FP32 if exact_cpu else agreement.ROUNDING[job['torch_dtype']]
        self._begin('train', 'Training, saving and resuming')
        for check in training.checks(job, nodes, folder, 0 if nodes.on_cpu else agreement.MARGIN * rounding):
            checks.append(check)
            self._doing = 'resume'
        self._begin('layout', 'Comparing with one rank and with transformers')
        checks += _compare(small, nodes, folder, rounding)

    def perform(self) -> Json:
        given, report = self._given, self._report
        self._begin('start', f'Meeting the {given.nodes} nodes' if given.nodes > 1 else 'Starting')
        plugins = {name: given[name] for name in PLUGINS if name in given.flags}
        try:
            with self._leftovers, cluster.joined(given, self._sandbox, plugins) as nodes:
                self._take_the_steps(nodes)
        except NotChecked as error:
            report.update({'not_checked': str(error)} if passed(self._checks) else {})
        except SwiftGuardError as error:
            self._checks.append(Check(self._doing, 'fault', str(error)))
        healthy = passed(self._checks) and not report['faults'] and 'not_checked' not in report
        with self._sandbox.own_variables():
            ran_on = {'versions': record.versions(), 'kernels': record.kernels(), 'patches': record.active_patches()}
        return {
            'ok': healthy,
            **report,
            'nodes': given.nodes,
            'ranks': given.world_size,
            'layout': given.layout(),
            'flags': stack.public_flags(given),
            **ran_on,
            'checks': [vars(check) for check in self._checks],
            'cannot_show': CANNOT_SHOW,
            'log': None if passed(self._checks) else str(self._sandbox.keep_log()),
        }


def _remove(folder: Path, parents: list[Path]) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # other nodes may be at it too
    for parent in parents:
        with contextlib.suppress(OSError):
            parent.rmdir()
