"""Run one step in Megatron and in transformers, and report how they differ."""

import pickle
import tempfile
from functools import partial
from pathlib import Path

from swift_guard import SwiftGuardError
from swift_guard.preflight import processes
from swift_guard.preflight.checks import Check
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal.data_sample import DataSample
from swift_guard.preflight.rehearsal.ranks import LocalRanks, train_only
from swift_guard.preflight.rehearsal.transformers_check import (
    compared_job,
    findings,
    lora,
    megatron_step,
    reference_model,
)
from swift_guard.preflight.rehearsal.transformers_check.findings import Findings, Folders
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.run import completion

NAME = 'transformers'
TOLERANCE = 1e-3  # relative. Both sides use fp32, and a correct model differs by about 1e-6

_REMEDY = (
    'Do not train with this model and these flags until the difference is explained. Run `swift-guard patches` to see '
    'whether a patch is turned off.'
)


def run(job: Job, data: DataSample, sandbox: Sandbox, max_ranks: int) -> Check:
    """Return the check `transformers` for a small job. It runs on at most `max_ranks` CPU ranks of this machine."""
    found = find_differences(job, data, sandbox, max_ranks, TOLERANCE)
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


def find_differences(job: Job, data: DataSample, sandbox: Sandbox, max_ranks: int, tolerance: float) -> Findings:
    """Compare a step of the small job with transformers. `sandbox` must have opened the job's model."""
    if not compared_job.has_loss_over_tokens(job):
        return Findings(obstacle='Only a loss over tokens can be compared, and this job has another loss.')

    def compare(seed: int) -> Findings:
        with tempfile.TemporaryDirectory(dir=sandbox.folder) as name:
            folder = Path(name)
            return _compare_once(compared_job.make(job, data, folder, max_ranks), folder, sandbox, tolerance, seed)

    found = compare(seed=0)
    if found.may_be_a_tie:
        # A tie between two experts does not happen again with other weights, and a real fault does.
        found = compare(seed=1)
    return found


def _compare_once(job: Job, folder: Path, sandbox: Sandbox, tolerance: float, seed: int) -> Findings:
    """Write a random model into `folder`, let Megatron train it for one step, and compare the result."""
    start_model = folder / 'start'
    try:
        processes.call_in_fork(
            partial(reference_model.write_random_model, Path(job['model']), start_model, seed), sandbox.log
        )
    except SwiftGuardError as error:
        return Findings(obstacle=f'transformers cannot build it without code from its publisher. {error}')

    record_file = folder / 'step.pickle'
    try:
        folders = _train_one_step(job.changed(model=str(start_model)), folder, record_file, sandbox, seed)
    except SwiftGuardError as error:
        return Findings(obstacle=f'Megatron cannot train the model that transformers has saved. {error}')

    try:
        return processes.call_in_fork(partial(_compare_with_record, folders, record_file, tolerance), sandbox.log)
    except SwiftGuardError as error:
        return Findings(obstacle=f'transformers cannot repeat the step. {error}')


def _train_one_step(job: Job, folder: Path, record_file: Path, sandbox: Sandbox, seed: int) -> Folders:
    """Run the compared step in Megatron, and return where its files are."""
    ranks = LocalRanks(sandbox)
    job = job.changed(output_dir=str(folder / 'step'))
    checkpoint = completion.folder_of(folder / 'step', 1)
    run_step = partial(megatron_step.run, record_file=record_file)
    if job['tuner_type'] == 'full':
        ranks.run(job, run_step)
        return Folders(Path(job['model']), checkpoint)

    # Only Megatron knows which modules the job's flags give LoRA to, so it saves the adapter that the step starts from.
    adapter_job = job.on_one_rank().changed(
        lr=1e-30, global_batch_size=job['micro_batch_size'], merge_lora=False, output_dir=str(folder / 'adapter')
    )
    ranks.run(adapter_job, train_only)
    start_adapter = completion.folder_of(folder / 'adapter', 1)
    processes.call_in_fork(partial(lora.randomise, start_adapter, seed), sandbox.log)

    job = job.changed(adapters=[str(start_adapter)])
    if job['rlhf_type'] == 'dpo':
        job = job.changed(ref_adapters=[str(start_adapter)])
    ranks.run(job, run_step)
    return Folders(Path(job['model']), Path(f'{checkpoint}-merged'), start_adapter, checkpoint)


def _compare_with_record(folders: Folders, record_file: Path, tolerance: float) -> Findings:
    """Compare the recorded step. A difference is only a warning if a plugin may have made it on purpose."""
    step = pickle.loads(record_file.read_bytes())
    found = findings.compare(folders, step, tolerance)
    if found.faults and step.user_code:
        note = f'The plugin {step.user_code} takes part in the step, so the difference may be intended.'
        return Findings(warnings=[*found.faults, note])
    return found
