"""The scenes of a rehearsal: training with an evaluation and a save, a resume, and a comparison with one rank."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.checkpoint import completion, resume
from swift_guard.preflight import forks
from swift_guard.preflight.checks import Check
from swift_guard.preflight.job import FIRST, LAST, SIZES, Job, as_flags
from swift_guard.preflight.planning import dry_run, plan, traps
from swift_guard.preflight.rehearsal import ranks, sample, scale, shrink
from swift_guard.preflight.sandbox import WEIGHT_FLAGS, Sandbox, for_the_portable_backend
from swift_guard.upstream import Json

STEPS, SAVED_STEP, TOLERANCE, MAX_WEIGHT_BYTES = 4, 2, 1e-3, 200 << 20
MERGED_TOLERANCE = 2e-2
CANNOT_SHOW = 'the real kernels, the network, real memory use, or the real weights and the rest of the data'
_SCHEDULE = {
    **dict.fromkeys(('num_train_epochs', 'save_strategy', 'lr_decay_iters', 'lr_warmup_iters', 'lr_warmup_fraction')),
    **dict.fromkeys(('min_lr', 'lr_warmup_init', 'lr_wsd_decay_iters', 'finetune', 'save_total_limit')),
    **dict.fromkeys(('dataset_num_proc', 'packing_num_proc', 'split_dataset_ratio', 'interleave_prob', 'columns')),
    **dict.fromkeys(('cached_dataset', 'cached_val_dataset', 'ref_model', 'new_special_tokens', *WEIGHT_FLAGS)),
    'train_iters': STEPS,
    'save_steps': SAVED_STEP,
    'eval_steps': SAVED_STEP,
    'eval_iters': 1,
    'logging_steps': 1,
    'lr': 1e-3,  # a usual rate would not move a bf16 weight in four steps
    'lr_decay_style': 'constant',
    'dataloader_num_workers': 0,
}
_SMALL_MEDIA = {
    **dict.fromkeys(('MAX_PIXELS', 'VIDEO_MAX_PIXELS', 'VIDEO_MIN_PIXELS'), '16384'),
    **dict.fromkeys(('IMAGE_MAX_TOKEN_NUM', 'VIDEO_MAX_TOKEN_NUM', 'VIDEO_MIN_TOKEN_NUM'), '16'),
    **dict.fromkeys(('FPS_MIN_FRAMES', 'FPS_MAX_FRAMES'), '2'),
}
# Without rounding, and without what by its definition depends on how tokens are shared out.
_EXACT = {
    **dict.fromkeys(('moe_expert_capacity_factor', 'moe_pad_expert_input_to_capacity', 'moe_aux_loss_coeff')),
    **dict.fromkeys(('moe_z_loss_coeff', 'group_by_length', 'data_sharding', 'val_dataset', 'eval_iters', 'streaming')),
    **dict.fromkeys(('use_precision_aware_optimizer', 'exp_avg_dtype', 'exp_avg_sq_dtype', 'main_grads_dtype')),
    **dict.fromkeys(('bf16', 'fp16', 'cross_entropy_loss_fusion', 'train_dataloader_shuffle'), False),
    'torch_dtype': 'float32',
    'lora_dropout': 0.0,
    'train_iters': 2,
}
_ONE_RANK = {
    **dict.fromkeys((*SIZES.values(), FIRST, LAST, 'pipeline_model_parallel_layout')),
    **dict.fromkeys(('account_for_embedding_in_pipeline_split', 'account_for_loss_in_pipeline_split')),
    **dict.fromkeys(('microbatch_group_size_per_vp_stage', 'overlap_param_gather_with_optimizer_step')),
}


def _on_one_rank(job: Job) -> Job:
    return dataclasses.replace(job.changed(**_ONE_RANK), nodes=1, ranks_per_node=1)


def _in_a_fork(work: Callable[[], object], sandbox: Sandbox) -> Any:
    if isinstance(outcome := forks.run([work], sandbox.log)[0], forks.Failure):
        raise SwiftGuardError(outcome.message)
    return outcome


def _shrunken(checked: plan.Checked, max_ranks: int, sandbox: Sandbox) -> tuple[Job, list[str]]:
    job, resolved = checked.job, checked.stages[0].args
    if missing := traps.missing_files(job.changed(val_dataset=None)):
        raise SwiftGuardError(f'A rehearsal needs the start of the data, and {missing[0]} is not on this machine.')
    rows = _in_a_fork(partial(sample.take, job, sandbox), sandbox)
    checked.warnings += rows.warnings
    job = for_the_portable_backend(job)[0].changed(tuner_type=resolved.tuner_type)
    replaced = {name: job[name] for name in (*WEIGHT_FLAGS, 'ref_model', 'new_special_tokens') if job[name]}
    job, fewer = scale.with_fewer_ranks(job.changed(**_SCHEDULE), max_ranks)
    job, shorter = scale.with_shorter_samples(job, resolved.max_length, rows.has_media)
    job, smaller = shrink.write_config(job, sandbox.processor.model_info.config, sandbox.folder / 'model')
    # Packing makes one sample of several rows.
    data = [rows.write(sandbox.folder / 'sample.jsonl', job['global_batch_size'] * (16 if job['packing'] else 2))]
    caches = dict.fromkeys(('MODELSCOPE_CACHE', 'HF_DATASETS_CACHE'), str(sandbox.folder / 'cache'))
    os.environ.update({**_SMALL_MEDIA, **caches})
    job = sandbox.open_model(job.changed(dataset=data, val_dataset=data, model_kwargs=None))
    return job, [*smaller, 'random weights', *fewer, *shorter, *([f'without {as_flags(replaced)}'] if replaced else [])]


def _write_weights(job: Job, sandbox: Sandbox) -> None:
    alone = _on_one_rank(job).changed(perform_initialization=True)
    built = dry_run.stages_of([alone], sandbox)[0]
    if isinstance(built, forks.Failure) or built[0].weights > MAX_WEIGHT_BYTES:
        cause = built.message if isinstance(built, forks.Failure) else 'It stays too large.'
        raise SwiftGuardError(f'Shrinking a {job["model_type"]} model is not implemented. {cause}')
    ranks.run(alone, partial(ranks.save_random_weights, folder=Path(job['model']), adapter=False), sandbox.log)
    if job['tuner_type'] != 'full':
        ranks.run(alone, partial(ranks.save_random_weights, folder=sandbox.folder / 'lora', adapter=True), sandbox.log)


def _series(logged: list[Json], name: str) -> list[float]:
    return [row[name] for row in logged if name in row]


def _largest_difference(first: list[Json], second: list[Json]) -> float:
    """Relative, in loss or gradient norm, over the steps that both end with."""
    pairs = [zip(_series(first, key)[::-1], _series(second, key)[::-1], strict=False) for key in ('loss', 'grad_norm')]
    return max(abs(a - b) / max(abs(b), 1e-12) if math.isfinite(a + b) else math.inf for p in pairs for a, b in p)


def _agreement(name: str, subject: str, difference: float) -> Check:
    verb = 'agree' if difference <= TOLERANCE else f'should agree within {TOLERANCE:g}'
    detail = f'loss and gradient norm {verb} with {subject} (largest difference {difference:.0e})'
    return Check(name, 'ok' if difference <= TOLERANCE else 'fault', detail)


def _train_and_resume(job: Job, sandbox: Sandbox) -> Iterator[Check]:
    logged = ranks.train(job, sandbox.folder / 'run', sandbox.log)
    losses, evaluations = _series(logged, 'loss'), _series(logged, 'eval_loss')
    healthy = len(losses) == STEPS and all(map(math.isfinite, losses))
    yield Check('train', 'ok' if healthy else 'fault', f'loss {", ".join(f"{loss:.3f}" for loss in losses)}')
    healthy = bool(evaluations) and all(map(math.isfinite, evaluations))
    yield Check('evaluate', 'ok' if healthy else 'fault', f'loss {", ".join(f"{loss:.3f}" for loss in evaluations)}')
    checkpoint = sandbox.folder / f'run/checkpoint-{SAVED_STEP}'
    flaw = completion.flaw_as_a_whole(checkpoint)
    yield Check('save', 'fault' if flaw else 'ok', flaw or f'{checkpoint.name} is whole')
    if job['no_save_optim']:
        yield Check('resume', 'warning', 'not tried: --no_save_optim true leaves no exact way on')
    elif job['streaming']:
        yield Check('resume', 'warning', f'not tried: only {settings.RESUME.name}=auto finds its place in a stream')
    elif not flaw:
        flags = {**resume.loading_flags(checkpoint), 'save_steps': STEPS, 'eval_steps': STEPS}
        resumed = ranks.train(job.changed(**flags), sandbox.folder / 'resumed', sandbox.log)
        difference = _largest_difference(resumed, logged)
        merges = job['tuner_type'] != 'full' and job['save_safetensors'] and job['merge_lora'] is not False
        if merges and TOLERANCE < difference <= MERGED_TOLERANCE:
            cause = 'each save merges the adapter and takes it out again, which rounds the base weights'
            yield Check('resume', 'warning', f'it differs by {difference:.0e}: {cause}. --merge_lora false avoids that')
        else:
            yield _agreement('resume', 'the unbroken run', difference)


def _compare(job: Job, sandbox: Sandbox) -> Iterator[Check]:
    if job.world_size == 1:
        return
    # With one sample in a micro-batch, it does not matter which rank gets it.
    exact = job.changed(**_EXACT, micro_batch_size=1, global_batch_size=job.micro_batches * job.data_parallel_size)
    if job['tuner_type'] != 'full':
        exact = exact.changed(tuner_type='lora', adapters=[str(sandbox.folder / 'lora')])
    runs = [
        ranks.train(each, sandbox.folder / name, sandbox.log, saving=False)
        for name, each in (('together', exact), ('alone', _on_one_rank(exact)))
    ]
    yield _agreement('layout', 'a single rank in fp32', _largest_difference(*runs))


def perform(given: Job, max_ranks: int | None, sandbox: Sandbox, tell: Callable[[str], None]) -> Json:
    checked = plan.check(given, sandbox)
    report: Json = {'faults': [vars(fault) for fault in checked.faults], 'warnings': checked.warnings}
    if checked.faults:
        return {'ok': False, **report}
    job, changes = _shrunken(checked, max_ranks or scale.ranks_that_fit(), sandbox)
    _write_weights(job, sandbox)
    checks: list[Check] = []
    for name, scene, doing in (('train', _train_and_resume, 'Training'), ('layout', _compare, 'Comparing')):
        tell(f'{doing} on {job.world_size} CPU ranks...')
        try:
            checks.extend(scene(job, sandbox))
        except SwiftGuardError as error:
            checks.append(Check('resume' if checks and name == 'train' else name, 'fault', str(error)))
            break
    healthy = all(check.status != 'fault' for check in checks)
    return {
        'ok': healthy,
        **report,
        'ranks': job.world_size,
        'layout': job.layout(),
        'changed': changes,
        'checks': [vars(check) for check in checks],
        'cannot_show': CANNOT_SHOW,
        'log': None if healthy else str(sandbox.keep_log()),
    }
