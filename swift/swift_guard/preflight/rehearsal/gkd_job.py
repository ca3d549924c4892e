"""Check a GKD job as far as that is possible without a rollout engine: run only the check `transformers`.

The student and the teacher are both shrunk, and the teacher's vocabulary stays equal to, larger than or smaller than
the student's vocabulary. A job without a fault is still reported as not checked. Start reading at `make_report`.
"""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from swift_guard.models.meta_model import find_model_class
from swift_guard.preflight import processes
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import CP, EP, ETP, PARALLEL_SIZES, TP, Job, needs_other_processes
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.rehearsal import scale_down, small_job, small_model, small_width
from swift_guard.preflight.rehearsal.data_sample import MAX_TOKENS, DataSample
from swift_guard.preflight.rehearsal.transformers_check import check, compared_job, reference_model
from swift_guard.preflight.rehearsal.transformers_check.findings import Findings
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.training import patch_teacher_vocabulary
from swift_guard.upstream import Config, Json, torch

ONLY_ONE_CHECK = (
    'For a GKD job, only the check `transformers` runs, on CPU ranks of this machine and for one step on fixed '
    'responses. Generation was not rehearsed, and neither were the data, the pipeline stages, evaluation or a resume.'
)
CANNOT_SHOW = 'faults of generation, the data or the real weights, or anything that the other checks cover'

# In tokens. With this many tokens of its own, a random teacher is sure to have some of them among its best tokens.
_VOCABULARY_DIFFERENCE = 64
# The job's own rows may have no responses, and GKD's trainer does not truncate long rows.
_CONVERSATIONS = (
    ('What is a prime number?', 'A prime number has exactly two divisors: one and the number itself.'),
    ('Name three colours.', 'Red, green and blue are three colours.'),
    ('Why does ice float on water?', 'Ice floats because it is less dense than the liquid water around it.'),
    ('Count to five.', 'One, two, three, four, five.'),
)


class _SmallPair(NamedTuple):
    job: Job  # with the small student and the small teacher
    control: Job | None  # if the vocabularies differ, the same job with a teacher of the student's vocabulary size
    changes: list[str]  # for the report


def make_report(user_job: Job, max_ranks: int | None, sandbox: Sandbox, show_progress: Callable[[str], None]) -> Json:
    """Compare one step of the GKD job with transformers, and return a report in the format of `rehearse`."""
    max_ranks = max_ranks or scale_down.ranks_that_fit()
    job, teacher_config = _open_models(user_job, sandbox)
    student_size = _vocabulary_size(sandbox.processor.model_info.config)
    job, layout_changes = _with_compared_layout(job, max_ranks)
    try:
        pair = _shrink(job, teacher_config, student_size, sandbox)
    except Exception as error:
        reason = Failure.from_error(error).message
        raise NotChecked(f'The student and the teacher of this GKD job cannot be shrunk. {reason}') from None

    show_progress('Comparing a step of GKD with transformers...')
    compare = partial(check.find_differences, data=_fixed_data(), sandbox=sandbox, max_ranks=max_ranks)
    compare = partial(compare, tolerance=check.TOLERANCE, starts_from_mcore=bool(user_job['mcore_model']))
    found = compare(pair.job)
    if pair.control and _went_wrong_in_megatron(found):
        show_progress('Repeating the step with equal vocabularies...')
        found = _explained(found, compare(pair.control), student_size, _vocabulary_size(teacher_config))
    result = check.as_check(found)

    report: Json = {
        'ok': False,
        'faults': [],
        'warnings': [],
        'ranks': job.world_size,
        'layout': job.layout(),
        'changed': [*pair.changes, 'random weights', *layout_changes, 'fixed text samples in place of the dataset'],
        'checks': [vars(result)],
        'cannot_show': CANNOT_SHOW,
        'log': None,
    }
    if result.status == 'fault':
        report.update(warnings=[ONLY_ONE_CHECK], log=str(sandbox.save_log()))
    else:
        report.update(not_checked=ONLY_ONE_CHECK)
    return report


def _open_models(user_job: Job, sandbox: Sandbox) -> tuple[Job, Config]:
    """Open the student in the sandbox, and return its job and the teacher's config. Both models are local folders."""
    import transformers

    teacher = os.path.expanduser(user_job['teacher_model'])
    try:
        teacher_config = transformers.AutoConfig.from_pretrained(teacher, trust_remote_code=False)
        job = sandbox.open_model(user_job)
    except Exception:
        raise needs_other_processes('GKD') from None

    if job['tuner_type'] == 'full' and (job['adapters'] or job['mcore_adapter']):
        job = job.changed(tuner_type='lora')  # ms-swift would do the same when it loads the adapter
    # ms-swift would guess the teacher's type from the name of its folder. The type does not decide how it is built.
    teacher_type = job['teacher_model_type'] or job['model_type']
    return job.changed(teacher_model=teacher, teacher_model_type=teacher_type), teacher_config


def _vocabulary_size(config: Config) -> int:
    return getattr(config.get_text_config(), 'vocab_size', 0)


def _with_compared_layout(job: Job, max_ranks: int) -> tuple[Job, list[str]]:
    """Return the job on the ranks of the compared step, and a description of each change for the report."""
    one_stage = job.on_one_rank().changed(**{flag: job[flag] for flag in (TP, CP, EP, ETP)})
    small = compared_job.on_fewest_ranks(one_stage, max_ranks)
    changes = []
    for short_name, flag in PARALLEL_SIZES.items():
        if small[flag] != job[flag]:
            changes.append(f'{short_name} from {job[flag]} to {small[flag] or 1}')
    return small, changes


def _shrink(job: Job, teacher_config: Config, real_student_size: int, sandbox: Sandbox) -> _SmallPair:
    """Write the configs of the small student and the small teacher, and open the small student in the sandbox."""
    student_size, teacher_size = _small_vocabularies(real_student_size, _vocabulary_size(teacher_config), job[TP])
    real_max_length = sandbox.template(job).max_length or 0

    def write_config(source: str, config: Config, name: str, vocabulary_size: int) -> tuple[str, list[str]]:
        folder = sandbox.folder / name
        _, changes = small_model.write_config(
            job.changed(model=source),
            config,
            folder,
            native_kernels=False,
            real_max_length=real_max_length,
            vocabulary_size=vocabulary_size,
        )
        processes.call_in_fork(partial(_require_small_weights, folder), sandbox.log)
        return str(folder), changes

    student, student_changes = write_config(job['model'], sandbox.processor.model_info.config, 'model', student_size)
    teacher, teacher_changes = write_config(job['teacher_model'], teacher_config, 'teacher', teacher_size)
    changes = [*student_changes, *(f"the teacher's {change}" for change in teacher_changes)]
    if job['tuner_type'] != 'full' and os.path.samefile(job['teacher_model'], job['model']):
        changes.append('a separate teacher in place of the student without its adapter')
    if job['lmbda']:
        changes.append(f'--lmbda from {job["lmbda"]} to 0')

    top_k = job['gkd_logits_topk']
    shard_size = min(student_size, teacher_size) // job[TP]
    if top_k and top_k > shard_size:  # each rank first takes that many tokens from its own part of the vocabulary
        changes.append(f'--gkd_logits_topk from {top_k} to {shard_size}')
        top_k = shard_size

    os.environ.update({**small_job.SMALL_MEDIA_VARIABLES, **sandbox.cache_variables})
    small = job.without('new_special_tokens', 'model_kwargs')
    small = sandbox.open_model(small.changed(model=student, teacher_model=teacher, gkd_logits_topk=top_k))
    if teacher_size == student_size:
        return _SmallPair(small, None, changes)
    equal_teacher, _ = write_config(job['teacher_model'], teacher_config, 'equal-teacher', student_size)
    return _SmallPair(small, small.changed(teacher_model=equal_teacher), changes)


def _small_vocabularies(real_student_size: int, real_teacher_size: int, shards: int) -> tuple[int, int]:
    """Return the vocabulary sizes of the small student and the small teacher.

    Both are multiples of `shards`. Megatron would otherwise add rows, which would matter in so small a vocabulary.
    """
    student_size = min(real_student_size, small_width.VOCABULARY_SIZE) // shards * shards
    difference = _VOCABULARY_DIFFERENCE // shards * shards
    if real_teacher_size > real_student_size:
        return student_size, student_size + difference
    if real_teacher_size < real_student_size:
        return student_size, student_size - difference
    return student_size, student_size


def _require_small_weights(folder: Path) -> None:
    """Raise if the model of this config is too large for a rehearsal. This function runs in a fork."""
    config = reference_model.read_config(folder)
    with torch.device('meta'):
        model = find_model_class(config, must_generate=True)._from_config(config, attn_implementation='eager')
    weight_bytes = 2 * model.num_parameters()  # the limit is meant for weights in bf16
    limit_bytes = small_job.REHEARSAL_WEIGHT_BYTES
    if weight_bytes > limit_bytes:
        raise NotChecked(f'One would still take {weight_bytes >> 20} MiB, and the limit is {limit_bytes >> 20} MiB.')


def _fixed_data() -> DataSample:
    lines = []
    for question, response in _CONVERSATIONS:
        messages = [{'role': 'user', 'content': question}, {'role': 'assistant', 'content': response}]
        lines.append(json.dumps({'messages': messages}))
    return DataSample(lines, MAX_TOKENS, warnings=[])


def _went_wrong_in_megatron(found: Findings) -> bool:
    """Return whether Megatron's step has given a wrong result, or has crashed."""
    return bool(found.faults) or (found.obstacle or '').startswith(check.MEGATRON_FAILED)


def _explained(found: Findings, control: Findings, student_size: int, teacher_size: int) -> Findings:
    """Name the teacher's vocabulary as the cause of `found`, if the control with equal vocabularies agrees."""
    if control.faults:
        return control
    if control.obstacle:
        return found

    faults = found.faults or [f'{found.obstacle}'.rstrip('.') + '.']
    faults.append(
        f"The cause is the teacher's vocabulary, which has {teacher_size:,} tokens while the student's vocabulary has "
        f'{student_size:,}. With equal vocabularies, the step agrees with transformers.'
    )
    if not patch_teacher_vocabulary.PATCH.is_on():
        faults.append('The patch `teacher-vocabulary` corrects this, but it is off.')
    return Findings(faults=faults)
