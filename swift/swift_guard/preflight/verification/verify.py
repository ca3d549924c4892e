"""Run the checks of `swift-guard verify`, and put its report together.

Every node runs this same code, and ends with the same checks. The checks go from the cheapest to the most expensive:
the software stack, the flags, the hardware, a short training, and the comparison of one step with a CPU reference.
"""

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
from swift_guard.preflight.planning import pitfalls, plan
from swift_guard.preflight.rehearsal import comparison, data_sample, gkd_job, scale_down, small_job, step, training
from swift_guard.preflight.rehearsal.ranks import LocalRanks
from swift_guard.preflight.rehearsal.small_job import SmallJob
from swift_guard.preflight.rehearsal.transformers_check import check as transformers_check
from swift_guard.preflight.sandbox import PLUGIN_FLAGS, Sandbox
from swift_guard.preflight.verification import devices, network, stack
from swift_guard.preflight.verification.cluster import Cluster, joined
from swift_guard.run import record
from swift_guard.upstream import Json, Pipeline

CANNOT_SHOW = (
    'real memory use, faults that occur only at the real sizes, or problems in the real weights or the rest of the data'
)

_BF16_FLAGS = {'torch_dtype': 'bfloat16', 'bf16': True, 'cross_entropy_loss_fusion': True}
# A router's scores are replayed if they differ from the reference's scores by at most this many roundings.
_ROUTER_ROUNDINGS = 32
_MAX_NAMED = 4  # nodes in one message, and different messages in one check


class Verification:
    """One run of `verify` on one node."""

    def __init__(self, user_job: Job, sandbox: Sandbox, show_progress: Callable[[str], None]) -> None:
        self._user_job = user_job
        self._sandbox = sandbox
        self._show_progress = show_progress
        self._checks: list[Check] = []
        self._current_check = 'start'  # an error is reported as a fault of the check with this name
        self._cleanup = contextlib.ExitStack()
        self._report: Json = {'faults': [], 'warnings': [], 'changed': [], 'devices': []}

    def make_report(self) -> Json:
        """Run the checks together with the other nodes, and return the report."""
        job = self._user_job
        if job['rlhf_type'] == 'gkd':  # its one check needs no device, so each node runs it without the others
            report = gkd_job.make_report(job, None, self._sandbox, self._show_progress)
            return {**report, 'nodes': 1, 'devices': [], 'flags': stack.shareable_flags(job), **self._software()}

        self._begin('start', f'Waiting for all {job.nodes} nodes' if job.nodes > 1 else 'Starting')
        plugin_flags = {name: job[name] for name in PLUGIN_FLAGS if name in job.flags}
        try:
            with self._cleanup, joined(job, self._sandbox, plugin_flags) as cluster:
                self._run_checks(cluster)
        except NotChecked as error:
            if passed(self._checks):  # a fault that was already found is the more useful result
                self._report['not_checked'] = str(error)
        except SwiftGuardError as error:
            self._checks.append(Check(self._current_check, 'fault', str(error)))

        checks_passed = passed(self._checks)
        return {
            'ok': checks_passed and not self._report['faults'] and 'not_checked' not in self._report,
            **self._report,
            'nodes': job.nodes,
            'ranks': job.world_size,
            'layout': job.layout(),
            'flags': stack.shareable_flags(job),
            **self._software(),
            'checks': [vars(check) for check in self._checks],
            'cannot_show': CANNOT_SHOW,
            'log': None if checks_passed else str(self._sandbox.save_log()),
        }

    def _software(self) -> Json:
        with self._sandbox.job_environment():
            return {'versions': record.versions(), 'kernels': record.kernels(), 'patches': record.active_patches()}

    def _begin(self, check_name: str, progress_message: str) -> None:
        self._current_check = check_name
        self._show_progress(f'{progress_message}...')

    def _run_checks(self, cluster: Cluster) -> None:
        """Run the checks in order. After a fault of the stack, the flags or the hardware, nothing is trained."""
        stack_checks = cluster.decide(stack.describe_node(self._user_job, self._sandbox), stack.compare_nodes)
        self._checks += [Check(**check) for check in stack_checks]

        self._begin('model', 'Shrinking the model')
        if not passed(self._checks):
            return
        small = self._make_small_job(cluster)
        if not small:
            return
        job = small.job
        folder = self._choose_scratch_folder(cluster)

        self._begin('devices', f'Testing the devices and the network of {job.world_size} ranks')
        self._check_hardware(job, cluster)
        if not passed(self._checks):
            return

        rounding = comparison.ROUNDING_BY_DTYPE[job['torch_dtype']]
        if cluster.on_cpu and job['torch_dtype'] == 'float32':
            rounding = comparison.CPU_FP32_ROUNDING
        # The kernels on a CPU are deterministic, so there a resumed run must repeat the first run.
        run_to_run_rounding = 0 if cluster.on_cpu else comparison.MARGIN * rounding

        self._begin('train', 'Training, saving and resuming')
        for check in training.run_checks(job, cluster, folder, run_to_run_rounding):
            self._checks.append(check)
            self._current_check = 'resume'  # the first run has finished, so only the resumed run can still fail

        self._begin('layout', 'Comparing a step with one rank and with transformers')
        starts_from_mcore = bool(self._user_job['mcore_model'])
        for check in _compare_step(small, cluster, folder, rounding, starts_from_mcore):
            self._checks.append(check)

    def _make_small_job(self, cluster: Cluster) -> SmallJob | None:
        """Check the flags as `plan` does, and shrink the job. Return None if upstream refuses the job on any node."""
        checked = plan.check_job(self._user_job, self._sandbox)
        # All nodes report the faults of the node that has found the most.
        faults = cluster.decide([vars(fault) for fault in checked.faults], partial(max, key=len))
        # The nodes have reached each other, so MASTER_ADDR works, even if it is a loopback address.
        warnings = [warning for warning in checked.warnings if not warning.startswith(pitfalls.LOOPBACK_WARNING_START)]
        self._report.update(faults=faults, warnings=warnings)
        if faults:
            return None

        def take_data_sample() -> Json:
            # The report is meant to be shared, so it must not quote the data.
            return vars(data_sample.take(checked.job, self._sandbox, may_quote_rows=False))

        data = data_sample.DataSample(**cluster.from_node_0(take_data_sample))
        small = small_job.make(checked, data, self._user_job.world_size, self._sandbox, native_kernels=True)
        self._report.update(
            warnings=warnings + data.warnings,
            changed=small.changes,
            model_type=small.job['model_type'],
            precision=small.job['torch_dtype'],
        )
        cluster.extra_variables = small.variables
        return small

    def _choose_scratch_folder(self, cluster: Cluster) -> Path:
        """Return the path for a hidden folder on the file system of --output_dir, the same on every node.

        The folder is removed when the ranks of all nodes have ended, and so are the parents that were created for it.
        """
        output_dir = self._user_job['output_dir'] or 'megatron_output'
        require_writable(output_dir)
        existing_folder = Path(output_dir).expanduser().absolute()
        while not existing_folder.exists():
            existing_folder = existing_folder.parent

        folder = Path(cluster.from_node_0(lambda: str(existing_folder / f'.swift_guard_verify_{uuid.uuid4().hex}')))
        # Node 0 has chosen the path, so its parents may not exist on this node.
        missing_parents = [parent for parent in folder.parents if not parent.exists()]
        self._cleanup.callback(_remove_scratch_folder, folder, missing_parents)
        return folder

    def _check_hardware(self, job: Job, cluster: Cluster) -> None:
        """Add the checks `devices`, `attention`, `collectives` and `links`."""
        node_results = cluster.run(job, partial(_measure_hardware, job=job))
        hardware = cluster.decide(node_results, _make_hardware_checks)
        self._report['devices'] = hardware['devices']
        self._checks += [Check(**check) for check in hardware['checks']]

        if all(check.status == 'ok' for check in self._checks if check.name == 'attention'):
            cluster.disabled_patches = ('attention-probe',)  # otherwise, every later run would repeat the probe


def _remove_scratch_folder(folder: Path, created_parents: list[Path]) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # other nodes may be removing the same folder
    for parent in created_parents:
        with contextlib.suppress(OSError):
            parent.rmdir()


def _measure_hardware(pipeline: Pipeline, job: Job) -> Json:
    """Test this rank's device and its network. This function runs on every rank."""
    return {
        'node': identity.node_name(),
        'local_rank': local_rank(),
        **devices.measure(pipeline, job['attention_backend']),
        **network.measure(job.ranks_per_node),
    }


def _make_hardware_checks(results_by_node: list[list[Json]]) -> Json:
    """Return the hardware checks, and the names of the kinds of device. This function runs on node 0."""
    rank_results = []
    for node_results in results_by_node:
        rank_results += node_results
    checks = [*devices.make_checks(rank_results), *network.make_checks(rank_results)]
    return {
        'checks': [vars(check) for check in checks],
        'devices': sorted({result['device'] for result in rank_results}),
    }


def _compare_step(
    small: SmallJob, cluster: Cluster, scratch_folder: Path, rounding: float, starts_from_mcore: bool
) -> Iterator[Check]:
    """Yield the checks `transformers`, `kernels`, `layout` and `balance`.

    Each check adds one possible cause of error to the check before it: first Megatron's model, then the node's kernels,
    and then the parallel layout.
    """
    sandbox = cluster.sandbox
    jobs = step.make_jobs(small, sandbox.folder)
    references = cluster.from_node_0(partial(_run_references, jobs, sandbox))
    yield Check(**cluster.from_node_0(partial(_compare_with_transformers, small, sandbox, starts_from_mcore)))

    routes = sandbox.folder / 'routes.npy'
    routes.write_bytes(base64.b64decode(references['routes']))
    tolerances = comparison.Tolerances.from_bf16_run(references['bf16'], references['fp32'], rounding)
    measure = partial(step.measure, routes=routes, replay_tolerance=_ROUTER_ROUNDINGS * rounding)

    def compare_with_reference(check_name: str, measured: Json) -> Json:
        """Return the Check, as JSON, that compares a measurement with the fp32 reference."""
        # The reference replaces Muon with Adam, and then only the gradients can be compared.
        same_optimizer = jobs.all_ranks['optimizer'] == jobs.reference['optimizer']
        check = comparison.compare(
            check_name,
            measured,
            references['fp32'],
            "one rank in fp32 on node 0's CPU",
            tolerances,
            compare_updates=same_optimizer,
        )
        return vars(check)

    if small.job.world_size > 1:
        node_check = compare_with_reference('kernels', cluster.run_on_each_node(jobs.one_rank, measure))
        for check in cluster.decide([identity.node_name(), node_check], _merge_kernel_checks):
            yield Check(**check)

    all_ranks_job = jobs.all_ranks.changed(output_dir=str(scratch_folder / 'step'))
    measured = cluster.run(all_ranks_job, partial(measure, balanced=jobs.balanced))[0]
    # Only rank 0 has the gradients, so only node 0 can compare them.
    layout_check = Check(**cluster.from_node_0(partial(compare_with_reference, 'layout', measured)))
    yield layout_check
    if jobs.balanced:
        yield step.balance_check(measured, layout_check)


def _compare_with_transformers(small: SmallJob, sandbox: Sandbox, starts_from_mcore: bool) -> Json:
    """Return the check `transformers` as JSON. It runs on CPU ranks of this node."""
    max_ranks = scale_down.ranks_that_fit()
    return vars(transformers_check.run(small.job, small.data, sandbox, max_ranks, starts_from_mcore=starts_from_mcore))


def _run_references(jobs: step.StepJobs, sandbox: Sandbox) -> Json:
    """Run the step on one CPU rank of this node: in fp32, and in bf16 to see what rounding does."""
    routes = sandbox.folder / 'routes.npy'

    def run_step(job: Job, output_name: str, **measure_options: Any) -> Json:
        job = job.changed(output_dir=str(sandbox.folder / output_name))
        return LocalRanks(sandbox).run(job, partial(step.measure, **measure_options))[0]

    try:
        in_fp32 = run_step(jobs.reference, 'fp32', routes=routes)
        in_bf16 = run_step(
            jobs.reference.changed(**_BF16_FLAGS),
            'bf16',
            routes=routes,
            replay_tolerance=_ROUTER_ROUNDINGS * comparison.BF16_ROUNDING,
        )
    except SwiftGuardError as error:
        raise NotChecked(f'The reference run, with the shrunken model on one CPU rank, failed. {error}') from None

    return {'fp32': in_fp32, 'bf16': in_bf16, 'routes': base64.b64encode(routes.read_bytes()).decode()}


def _merge_kernel_checks(named_checks: list[tuple[str, Json]]) -> list[Json]:
    """Merge the `kernels` checks of all nodes: into one fault for each different message, or else into one `ok`."""
    nodes_by_fault = defaultdict(list)
    for node, check in named_checks:
        if check['status'] == 'fault':
            nodes_by_fault[check['detail']].append(node)

    if not nodes_by_fault:
        _, first_check = named_checks[0]
        return [{**first_check, 'detail': f'Each node ran the step on a single rank. {first_check["detail"]}'}]

    faults = []
    for detail, nodes in nodes_by_fault.items():
        message = f'A single rank on {", ".join(nodes[:_MAX_NAMED])} computes a wrong training step. {detail}'
        faults.append(vars(Check('kernels', 'fault', message)))
    return faults[:_MAX_NAMED]
