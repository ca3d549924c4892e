"""Run one step in Megatron and in transformers, and report how they differ."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from swift_guard import SwiftGuardError, settings
from swift_guard.preflight import processes
from swift_guard.preflight.checks import Check
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import comparison
from swift_guard.preflight.rehearsal.data_sample import DataSample
from swift_guard.preflight.rehearsal.ranks import LocalRanks, train_only
from swift_guard.preflight.rehearsal.transformers_check import (
    compared_job,
    findings,
    lora,
    megatron_step,
    reference_model,
    round_trip,
)
from swift_guard.preflight.rehearsal.transformers_check.aux_reference import AuxLosses
from swift_guard.preflight.rehearsal.transformers_check.findings import Findings, Folders
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.run import completion
from swift_guard.training import aux_losses

NAME = 'transformers'
TOLERANCE = 1e-3  # relative. Both sides use fp32, and a correct model differs by about 1e-6

_TEACHER_SEED_OFFSET = 100  # a teacher with the student's config must not get the student's weights
_APPLY = f'{settings.AUX_LOSS.name}=apply'
MEGATRON_FAILED = 'Megatron cannot train the model that transformers has saved.'
_REMEDY = (
    'Do not train with this model and these flags until the difference is explained. Run `swift-guard patches` to see '
    'whether a patch is turned off.'
)


def run(job: Job, data: DataSample, sandbox: Sandbox, max_ranks: int, *, starts_from_mcore: bool = False) -> Check:
    """Return the check `transformers` for a small job. It runs on at most `max_ranks` CPU ranks of this machine.

    `starts_from_mcore` says whether the user's job has --mcore_model, which a small job never has.
    """
    found = find_differences(job, data, sandbox, max_ranks, TOLERANCE, starts_from_mcore=starts_from_mcore)
    return as_check(found)


def as_check(found: Findings) -> Check:
    """Return the entry for the report that describes these findings."""
    if found.obstacle:
        return Check(NAME, 'warning', f'The model was not compared with transformers. {found.obstacle}')
    if found.faults:
        return Check(NAME, 'fault', ' '.join([*found.faults, _REMEDY]))
    if found.warnings:
        return Check(NAME, 'warning', ' '.join(found.warnings))
    return Check(
        NAME,
        'ok',
        f'The loss, the gradients of {found.compared_weights} weights and the saved files agree with transformers '
        f'(largest difference {found.largest_error:.0e}, limit {TOLERANCE:.0e}).',
    )


def find_differences(
    job: Job, data: DataSample, sandbox: Sandbox, max_ranks: int, tolerance: float, *, starts_from_mcore: bool = False
) -> Findings:
    """Compare a step of the small job with transformers. `sandbox` must have opened the job's model."""
    if not compared_job.has_loss_over_tokens(job):
        return Findings(obstacle='Only a loss over tokens can be compared, and this job has another loss.')

    def compare(seed: int) -> Findings:
        with tempfile.TemporaryDirectory(dir=sandbox.folder) as name:
            folder = Path(name)
            steps = _Steps(folder, sandbox, tolerance)
            try:
                step_job = steps.write_start(compared_job.make(job, data, folder, max_ranks), seed)
                found = _compare_and_explain(steps, step_job)
            except _Obstacle as obstacle:
                return Findings(obstacle=str(obstacle))

            trip = round_trip.plan(job, starts_from_mcore=starts_from_mcore, has_router_biases=found.has_router_biases)
            if trip and not found.faults:
                try:
                    found.faults += round_trip.find_faults(trip, step_job, folder, sandbox)
                except SwiftGuardError as error:
                    found.warnings.append(f'The model could not be compared after {trip}. {error}')
            return _with_plugin_excused(found)

    found = compare(seed=0)
    if found.may_be_a_tie:
        # A tie between two experts does not happen again with other weights, and a real fault does.
        found = compare(seed=1)
    return found


class _Obstacle(Exception):
    """Nothing can be compared. The message gives the reason in full sentences."""


@contextlib.contextmanager
def _errors_as_obstacles(what_failed: str) -> Iterator[None]:
    try:
        yield
    except SwiftGuardError as error:
        raise _Obstacle(f'{what_failed} {error}') from None


@dataclass
class _Steps:
    """Runs steps that all start from the same random weights, and compares each with transformers."""

    folder: Path
    sandbox: Sandbox
    tolerance: float

    def write_start(self, job: Job, seed: int) -> Job:
        """Write a random model, with its teacher and its adapter if it has them. Return the job that uses them."""
        start_model = self.folder / 'start'
        with _errors_as_obstacles('transformers cannot build it without code from its publisher.'):
            write_model = partial(reference_model.write_random_model, Path(job['model']), start_model, seed)
            processes.call_in_fork(write_model, self.sandbox.log)
            if job['rlhf_type'] == 'gkd':
                teacher = self.folder / 'teacher'
                write_teacher = partial(reference_model.write_random_model, Path(job['teacher_model']), teacher)
                processes.call_in_fork(partial(write_teacher, seed + _TEACHER_SEED_OFFSET), self.sandbox.log)
                job = job.changed(teacher_model=str(teacher))
        job = job.changed(model=str(start_model))
        if job['tuner_type'] == 'full':
            return job

        # Only Megatron knows which modules the job's flags give LoRA to, so it saves the adapter.
        adapter_job = compared_job.without_update(job).changed(
            merge_lora=False, output_dir=str(self.folder / 'adapter')
        )
        start_adapter = completion.folder_of(self.folder / 'adapter', 1)
        with _errors_as_obstacles(MEGATRON_FAILED):
            LocalRanks(self.sandbox).run(adapter_job, train_only)
            processes.call_in_fork(partial(lora.randomise, start_adapter, seed), self.sandbox.log)
        if job['rlhf_type'] == 'dpo':
            job = job.changed(ref_adapters=[str(start_adapter)])
        return job.changed(adapters=[str(start_adapter)])

    def compare(self, job: Job, *, fix_aux_losses: bool = False) -> Findings:
        """Let Megatron train for one step, and compare the result."""
        step_folder = Path(tempfile.mkdtemp(dir=self.folder))
        record_file = step_folder / 'step.pickle'
        with _errors_as_obstacles(MEGATRON_FAILED):
            run_step = partial(megatron_step.run, record_file=record_file, fix_aux_losses=fix_aux_losses)
            LocalRanks(self.sandbox).run(job.changed(output_dir=str(step_folder)), run_step)

        checkpoint = completion.folder_of(step_folder, 1)
        if job['tuner_type'] == 'full':
            folders = Folders(Path(job['model']), checkpoint)
        else:
            folders = Folders(Path(job['model']), Path(f'{checkpoint}-merged'), Path(job['adapters'][0]), checkpoint)
        with _errors_as_obstacles('transformers cannot repeat the step.'):
            compare_files = partial(_compare_with_record, folders, record_file, self.tolerance)
            return processes.call_in_fork(compare_files, self.sandbox.log)


def _compare_with_record(folders: Folders, record_file: Path, tolerance: float) -> Findings:
    step = pickle.loads(record_file.read_bytes())
    found = findings.compare(folders, step, tolerance)
    return replace(found, has_router_biases=step.has_router_biases, user_code=step.user_code)


def _compare_and_explain(steps: _Steps, job: Job) -> Findings:
    """Compare the job's step. If its auxiliary losses may be why it differs, take more steps to find that out."""
    found = steps.compare(job)
    aux = found.suspected_aux_losses
    if aux is None:
        return found

    # By default, the patch `aux-loss` leaves the wrong strength as it is. That is no fault, but it could hide one.
    if aux.patch_is_on and not aux_losses.is_fix_requested() and not found.obstacle:
        fixed = steps.compare(job, fix_aux_losses=True)
        if fixed.suspected_aux_losses is None:
            fixed.warnings.append(
                f'{_wrong_strength(aux, found)} With {_APPLY} the gradients agree. That setting changes the training '
                'results, so a coefficient that was tuned without it must be tuned again.'
            )
            return fixed
        found = fixed

    plain = steps.compare(job.without(*compared_job.AUX_LOSS_FLAGS))
    if plain.faults:
        return plain
    if found.obstacle:
        plain.warnings.append(
            f'The step agrees without {aux.flags}. The auxiliary losses were not compared, because {found.obstacle}.'
        )
    elif aux.patch_is_on or aux_losses.is_fix_requested():
        cause = f"Without {aux.flags} they agree, so the routers' auxiliary losses are wrong, even with {_APPLY}."
        plain.faults = [*found.faults, cause]
        plain.may_be_a_tie = True  # these losses choose experts of their own, without the routers' biases
    else:
        remedy = f'To correct that, turn the patch `aux-loss` on and set {_APPLY}.'
        plain.warnings.append(f'{_wrong_strength(aux, found)} {remedy}')
    return plain


def _wrong_strength(aux: AuxLosses, found: Findings) -> str:
    return (
        f"The routers' auxiliary losses do not have the strength given by {aux.flags}, so the gradients differ from "
        f'those in transformers by up to {comparison.percent(found.largest_error)}.'
    )


def _with_plugin_excused(found: Findings) -> Findings:
    """Turn the faults into warnings if a plugin may have made the difference on purpose."""
    if found.faults and found.user_code:
        note = f'The plugin {found.user_code} takes part in the step, so the difference may be intended.'
        return Findings(warnings=[*found.faults, note])
    return found
