"""Turn a job into a small one of the same kind: its model, random weights and a sample of its data."""

import dataclasses
import os
import zlib
from functools import partial
from pathlib import Path

from swift_guard import SwiftGuardError
from swift_guard.preflight import forks
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import Job, as_flags
from swift_guard.preflight.planning import dry_run, plan
from swift_guard.preflight.rehearsal import scale, shrink
from swift_guard.preflight.rehearsal.ranks import Ranks
from swift_guard.preflight.rehearsal.sample import Sample
from swift_guard.preflight.sandbox import WEIGHT_FLAGS, Sandbox, for_the_portable_backend
from swift_guard.upstream import Pipeline, np, swift, torch

STEPS, SAVED_STEP, MAX_WEIGHT_BYTES = 4, 2, 400 << 20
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
_ANSWERS = ('GENERATIVE_RERANKER_POSITIVE_TOKEN', 'GENERATIVE_RERANKER_NEGATIVE_TOKEN')


@dataclasses.dataclass
class Miniature:
    job: Job
    changes: list[str]
    rows: Sample
    adapter: Path  # random, as a new adapter's first matrix has no gradient
    variables: dict[str, str]  # which its ranks need


def _variables(sandbox: Sandbox) -> dict[str, str]:
    tokenizer = getattr(sandbox.processor, 'tokenizer', sandbox.processor)
    # A reranker's two answers must lie within the small vocabulary.
    answers = dict(zip(_ANSWERS, tokenizer.convert_ids_to_tokens([70, 80]), strict=True))
    return {**_SMALL_MEDIA, **sandbox.caches, **answers}


def make(checked: plan.Checked, rows: Sample, max_ranks: int, sandbox: Sandbox, *, for_kernels: bool) -> Miniature:
    """`for_kernels` keeps the flags that need native kernels, and sizes that those accept."""
    job, resolved = checked.job, checked.stages[0].args
    job = (job if for_kernels else for_the_portable_backend(job)[0]).changed(tuner_type=resolved.tuner_type)
    replaced = {name: job[name] for name in (*WEIGHT_FLAGS, 'ref_model', 'new_special_tokens') if job[name]}
    job, fewer = scale.with_fewer_ranks(job.changed(**_SCHEDULE), max_ranks)
    job, shorter = scale.with_shorter_samples(job, resolved.max_length, rows.room)
    # Packing makes one sample of several rows.
    data = [rows.write(sandbox.folder / 'sample.jsonl', job['global_batch_size'] * (16 if job['packing'] else 2))]
    os.environ.update(variables := _variables(sandbox))
    try:
        config = sandbox.processor.model_info.config
        job, smaller = shrink.write_config(job, config, sandbox.folder / 'model', for_kernels=for_kernels)
        job = sandbox.open_model(job.changed(dataset=data, val_dataset=data, model_kwargs=None))
        _write_weights(for_the_portable_backend(job)[0], sandbox)
    except (SwiftGuardError, LookupError, TypeError) as error:  # the last two, from a config of an unknown shape
        raise NotChecked(f'A {job["model_type"]} model cannot be shrunken: {error}') from None
    changes = [*smaller, 'random weights', *fewer, *shorter, *([f'without {as_flags(replaced)}'] if replaced else [])]
    return Miniature(job, changes, rows, sandbox.folder / 'lora', variables)


def _write_weights(job: Job, sandbox: Sandbox) -> None:
    alone = job.on_one_rank().changed(perform_initialization=True)
    if isinstance(built := dry_run.stages_of([alone], sandbox)[0], forks.Failure):
        raise SwiftGuardError(built.message)
    if built[0].weights > MAX_WEIGHT_BYTES:
        raise SwiftGuardError(f'its weights still take {built[0].weights >> 20} MiB.')
    Ranks(sandbox).run(alone, partial(_save_random_weights, folder=Path(job['model']), adapter=False))
    if job['tuner_type'] != 'full':
        Ranks(sandbox).run(alone, partial(_save_random_weights, folder=sandbox.folder / 'lora', adapter=True))


def _save_random_weights(pipeline: Pipeline, folder: Path, *, adapter: bool) -> None:
    """Through the bridge, which knows every architecture's names, and its MTP layers. Every node gets the same bits."""
    args = pipeline.args
    models = swift.megatron.model.get_mcore_model(args, pipeline.template.config)
    if adapter:
        swift.megatron.utils.prepare_mcore_model(args, models[0])
    for name, parameter in models[0].named_parameters():
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(parameter.shape, np.float32)
        # Large enough for every layer to leave its mark on the loss, and no layer drowns the others.
        size = 0.02 if 'lora_B' in name else min(0.1, (parameter.numel() / max([1, *parameter.shape[:1]])) ** -0.5)
        is_a_scale = parameter.ndim <= 1 and bool((parameter == 1).all())
        parameter.data.copy_(torch.as_tensor(noise * size + is_a_scale))
    models[0].config.bridge.save_weights(models, str(folder), peft_format=adapter)
    if adapter:
        (folder / 'adapter_config.json').write_text('{}')  # the job's own flags say the rest
