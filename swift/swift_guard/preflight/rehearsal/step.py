"""One step of a job, made so that every layout must compute the same, and what a rank sees of it."""

import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from swift_guard import settings
from swift_guard.cluster.barrier import gathered
from swift_guard.common import run_state
from swift_guard.patching import swapped
from swift_guard.preflight.checks import Check
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import gradients, routing, sample, watching
from swift_guard.preflight.rehearsal.miniature import Miniature
from swift_guard.preflight.sandbox import for_the_portable_backend
from swift_guard.upstream import Json, Pipeline, Row, Tensors, Trainer, dist, later_flag, np

SKETCH, NORM_TOLERANCE = 128, 1e-3
# Without what by its definition depends on how tokens are shared out, and without FP8, which no CPU can repeat.
_COMPARABLE = {
    **dict.fromkeys(('moe_expert_capacity_factor', 'moe_pad_expert_input_to_capacity', 'moe_aux_loss_coeff')),
    **dict.fromkeys(('moe_z_loss_coeff', 'group_by_length', 'data_sharding', 'val_dataset', 'eval_iters', 'streaming')),
    **dict.fromkeys(('fp8_format', 'fp8_param_gather', 'fp4_format', 'fp4_param_gather', 'moe_router_dtype')),
    **dict.fromkeys(('packing', 'packing_length', 'vit_lr', 'aligner_lr', 'metric_for_best_model')),
    **dict.fromkeys(('dataset_shuffle', 'train_dataloader_shuffle'), False),
    'truncation_strategy': 'left',
    'lora_dropout': 0.0,
    'train_iters': 1,
    # Adam's step is then nearly proportional to the gradient, and large enough to show in bf16.
    'adam_eps': 1.0,
    'lr': 30.0,
    'weight_decay': 0.0,
}
_NO_ROUNDING = {
    **dict.fromkeys(('exp_avg_dtype', 'exp_avg_sq_dtype', 'main_grads_dtype', 'main_params_dtype')),
    **dict.fromkeys(('bf16', 'fp16', 'cross_entropy_loss_fusion'), False),
    'torch_dtype': 'float32',
}
_PLAIN_OPTIMIZER = ('optimizer_cpu_offload', 'optimizer_offload_fraction', 'use_precision_aware_optimizer')


def in_fp32(job: Job) -> Job:
    return job.changed(**_NO_ROUNDING)


@dataclass
class Step:
    together: Job
    alone: Job  # the same step on one rank
    reference: Job  # and there in fp32, with the portable kernels and a plain optimizer
    balanced: bool  # whether `together` is to be


def _ignores_grouping(job: Job) -> bool:
    """Whether it does not matter which rows share a micro-batch."""
    if job['rlhf_type'] == 'dpo':
        return not (job['rpo_alpha'] or job['mtp_num_layers']) and job['loss_type'] in (None, 'sigmoid')
    return (
        not job['rlhf_type']
        and job['task_type'] in (None, 'causal_lm')
        and job['calculate_per_token_loss'] is not False
    )


def make(miniature: Miniature, folder: Path) -> Step:
    job = miniature.job
    balanced = settings.BALANCE.get() and not (job['packing'] or job['streaming'])
    micro = 1 if not _ignores_grouping(job) else 2 if job['packing'] else job['micro_batch_size']
    replicas, rows = job.data_parallel_size, job.micro_batches * job.data_parallel_size * micro
    # Embeddings take their negatives from all replicas. Other rows can repeat, so that one rank has few to run.
    shared = replicas if job['task_type'] == 'embedding' else 1
    period = rows if shared > 1 else max(n for n in range(micro, sample.ROWS + 1, micro) if rows % n == 0)
    data = [miniature.rows.write(folder / 'step.jsonl', rows, period)]
    job = job.changed(**_COMPARABLE, padding_free=job['padding_free'] or job['packing'], dataset=data)
    job = job.changed(micro_batch_size=micro, global_batch_size=rows, output_dir=str(folder / 'step'))
    if job['torch_dtype'] == 'float32':
        job = in_fp32(job)
    if job['tuner_type'] != 'full':
        job = job.changed(tuner_type='lora', adapters=[str(miniature.adapter)])
    alone = job.on_one_rank().changed(micro_batch_size=micro * shared, global_batch_size=period)
    plain = for_the_portable_backend(in_fp32(alone))[0].changed(
        **dict.fromkeys(_PLAIN_OPTIMIZER), attention_backend='auto'
    )
    return Step(job, alone, plain, balanced)


def sketches(tensors: Tensors) -> dict[str, list[float]]:
    """A few sums with random signs, which are as far apart as the tensors are. A layer's experts count as one."""
    found: Json = {}
    for name, tensor in tensors.items():
        signs = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 2, tensor.numel(), np.int8) * 2 - 1
        signed = np.pad(tensor.flatten().numpy() * signs, (0, -len(signs) % SKETCH))
        name = re.sub(r'(?<=experts\.)\d+', '*', name.removeprefix('base_model.model.'))
        found[name] = found.get(name, 0) + signed.reshape(-1, SKETCH).sum(axis=0, dtype=np.float64)
    return {name: sketch.tolist() for name, sketch in found.items()}


def observe(
    pipeline: Pipeline,
    routes: Path,
    within: float | None = None,
    then: Callable[[Trainer, list[Row], Tensors], Json] | None = None,
    balanced: bool = False,
) -> Json:
    """It records the `routes`, or repeats them `within` that error. `then` gets the step's rows and gradients."""
    # The rows are cut to much the same length, so only more room makes another deal than stock's pay.
    room = 4 * pipeline.args.micro_batch_size * pipeline.args.max_length
    os.environ.update({settings.BALANCE.name: str(int(balanced)), settings.BALANCE_TOKENS.name: str(room)})

    def watch(trainer: Trainer, train: watching.Train) -> Json:
        save_routes = routing.record(trainer, routes) if within is None else None
        if within is not None:
            routing.replay(trainer, routes, within)
        watching.lower_the_loss_scale(trainer)
        collate, optimize, own = trainer.data_collator, trainer.optimizer.step, {}
        rows: list[Row] = []
        counts = [trainer.args.num_microbatches]
        scale, before = float(trainer.optimizer.get_loss_scale()), gradients.weights(trainer)

        def keep_rows(batch: list[Row]) -> object:
            rows.extend(dict(row) for row in batch)
            return collate(batch)

        def keep_gradients() -> object:
            counts.append(trainer.args.num_microbatches)
            # FSDP keeps only shards of the gradients. Its updates show them as well.
            if not later_flag(trainer.args, 'use_megatron_fsdp'):
                own.update(gradients.of(trainer))
            return optimize()

        with (
            swapped(trainer, data_collator=keep_rows, save_checkpoint=lambda: None),
            swapped(trainer.optimizer, step=keep_gradients),
        ):
            logged = train()
        if save_routes:
            save_routes()
        seen: Json = {name: watching.series(logged, name)[0] for name in ('loss', 'grad_norm')}
        seen.update(micro_batches=counts, not_balanced=run_state.of(trainer).why_not_balanced)
        updates = {name: weight - before[name] for name, weight in gradients.weights(trainer).items()}
        whole: Tensors = {}
        if not later_flag(trainer.args, 'use_megatron_fsdp'):
            export = gradients.exporter(trainer)
            whole = {name: each / scale for name, each in export(own).items()}
            seen['true_norm'] = gradients.norm(whole)
            if any(gathered(abs(seen['grad_norm'] - seen['true_norm']) > NORM_TOLERANCE * seen['true_norm'])):
                seen['miscounted'] = gradients.miscounted(trainer, own, export)
        if dist.get_rank() == 0:
            seen.update(
                gradients=sketches(whole), updates=sketches(updates), **(then(trainer, rows, whole) if then else {})
            )
        return seen

    return watching.run(pipeline, watch)


def balance_check(seen: Json, layout: Check) -> Check:
    """`layout` compared the balanced step with one that was not."""
    usual, dealt = seen['micro_batches'][:2]
    if seen['not_balanced']:
        return Check('balance', 'warning', f'it has no effect: {seen["not_balanced"]}')
    if layout.status != 'ok':
        return Check('balance', 'warning', f'the step that differs was balanced. Try without {settings.BALANCE.name}')
    counts = f'{dealt} micro-batches a rank, where stock has {usual}'
    return Check('balance', 'ok', f'that step was balanced ({counts}), and the one on one rank was not')
