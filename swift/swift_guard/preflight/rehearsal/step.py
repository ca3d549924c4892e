"""Define a training step that every layout must compute alike, and measure its loss, gradients and updates.

`make_jobs` turns the small job into jobs of that one step. `measure` runs on each rank of such a job, and
`comparison.py` compares the measurements.
"""

import os
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from swift_guard import settings
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.common import speed_options
from swift_guard.patching import swapped
from swift_guard.preflight.checks import Check
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import data_sample, gradients, routing, trainer_hooks
from swift_guard.preflight.rehearsal.gradients import ByParameter
from swift_guard.preflight.rehearsal.small_job import SmallJob
from swift_guard.preflight.rehearsal.trainer_hooks import TrainFunction
from swift_guard.preflight.sandbox import for_portable_backend
from swift_guard.upstream import PEFT_PREFIX, Json, Pipeline, Tensors, Trainer, dist, np

SKETCH_SIZE = 128  # the numbers that stand for one tensor

# The compared step runs without these flags.
_INCOMPARABLE_FLAGS = (
    # By their definition, these depend on how the tokens are distributed over ranks and micro-batches.
    'moe_expert_capacity_factor',
    'moe_pad_expert_input_to_capacity',
    'moe_aux_loss_coeff',
    'moe_z_loss_coeff',
    'group_by_length',
    'data_sharding',
    'streaming',
    'packing',
    'packing_length',
    # The reference on the CPU cannot repeat FP8 or FP4, and every run gets the default dtype for its routers.
    'fp8_format',
    'fp8_param_gather',
    'fp4_format',
    'fp4_param_gather',
    'moe_router_dtype',
    # The step has no evaluation, and one learning rate for all weights.
    'val_dataset',
    'eval_iters',
    'metric_for_best_model',
    'vit_lr',
    'aligner_lr',
)
_ONE_STEP_FLAGS = {
    'dataset_shuffle': False,
    'train_dataloader_shuffle': False,
    'truncation_strategy': 'left',
    'lora_dropout': 0.0,
    'train_iters': 1,
    # With these three, Adam's update is nearly proportional to the gradient, and is large enough to show in bf16.
    'adam_eps': 1.0,
    'lr': 30.0,
    'weight_decay': 0.0,
}
_OPTIMIZER_DTYPE_FLAGS = ('exp_avg_dtype', 'exp_avg_sq_dtype', 'main_grads_dtype', 'main_params_dtype')
_OPTIMIZER_MEMORY_FLAGS = ('optimizer_cpu_offload', 'optimizer_offload_fraction', 'use_precision_aware_optimizer')


def in_fp32(job: Job) -> Job:
    """Return a copy of the job that computes and stores everything in fp32."""
    job = job.without(*_OPTIMIZER_DTYPE_FLAGS)
    return job.changed(bf16=False, fp16=False, cross_entropy_loss_fusion=False, torch_dtype='float32')


@dataclass
class StepJobs:
    """The three jobs whose training step is compared: on all ranks, on one rank, and the fp32 reference."""

    all_ranks: Job  # with the user's layout
    one_rank: Job  # with the user's precision and kernels
    reference: Job  # on one rank in fp32, with the portable kernels and a plain optimizer
    balanced: bool  # whether `all_ranks` is to be run with balancing


def make_jobs(small: SmallJob, folder: Path) -> StepJobs:
    """Write the step's data into `folder`, and return the jobs that run the step."""
    job = small.job
    balanced = settings.BALANCE.get() and not (job['packing'] or job['streaming'])

    if not _loss_ignores_grouping(job):
        micro_batch_size = 1
    elif job['packing']:
        micro_batch_size = 2  # two rows without padding stand in for a pack
    else:
        micro_batch_size = job['micro_batch_size']
    replicas = job.data_parallel_size
    step_rows = job.micro_batches * replicas * micro_batch_size

    if job['task_type'] == 'embedding' and replicas > 1:
        # An embedding loss takes its negatives from all replicas, so one rank must run all their rows at once.
        one_rank_micro_batch_size = micro_batch_size * replicas
        one_rank_rows = step_rows
    else:
        # The step repeats a few rows. One rank gets the same mean gradient from running those rows only once.
        one_rank_micro_batch_size = micro_batch_size
        row_counts = range(micro_batch_size, data_sample.ROWS + 1, micro_batch_size)
        one_rank_rows = max(count for count in row_counts if step_rows % count == 0)
    dataset = [small.data.write(folder / 'step.jsonl', step_rows, period=one_rank_rows)]

    all_ranks = job.without(*_INCOMPARABLE_FLAGS).changed(
        **_ONE_STEP_FLAGS,
        padding_free=job['padding_free'] or job['packing'],
        dataset=dataset,
        micro_batch_size=micro_batch_size,
        global_batch_size=step_rows,
        output_dir=str(folder / 'step'),
    )
    if all_ranks['torch_dtype'] == 'float32':
        all_ranks = in_fp32(all_ranks)
    if all_ranks['tuner_type'] != 'full':
        all_ranks = all_ranks.changed(tuner_type='lora', adapters=[str(small.adapter)])

    one_rank = all_ranks.on_one_rank()
    one_rank = one_rank.changed(micro_batch_size=one_rank_micro_batch_size, global_batch_size=one_rank_rows)
    reference = for_portable_backend(in_fp32(one_rank)).job
    reference = reference.without(*_OPTIMIZER_MEMORY_FLAGS).changed(attention_backend='auto')
    return StepJobs(all_ranks, one_rank, reference, balanced)


def _loss_ignores_grouping(job: Job) -> bool:
    """Return whether the job's loss stays the same, whichever rows share a micro-batch."""
    if job['rlhf_type'] == 'dpo':
        has_extra_losses = job['rpo_alpha'] or job['mtp_num_layers']
        return not has_extra_losses and job['loss_type'] in (None, 'sigmoid')
    if job['rlhf_type']:
        return False
    return job['task_type'] in (None, 'causal_lm') and job['calculate_per_token_loss'] is not False


def sketches(tensors: Tensors) -> dict[str, list[float]]:
    """Reduce each tensor to `SKETCH_SIZE` numbers, so that it is cheap to send to another node.

    Each number sums a part of the tensor's elements with random signs. Two sketches are about as far apart as their
    tensors are. The experts of one layer share one sketch.
    """
    sketch_by_name: Json = {}
    for name, tensor in tensors.items():
        random = np.random.default_rng(zlib.crc32(name.encode()))  # the same signs in every run
        signs = random.integers(0, 2, tensor.numel(), np.int8) * 2 - 1
        signed_values = tensor.flatten().numpy() * signs
        padded_values = np.pad(signed_values, (0, -len(signed_values) % SKETCH_SIZE))
        sketch = padded_values.reshape(-1, SKETCH_SIZE).sum(axis=0, dtype=np.float64)

        shared_name = re.sub(r'(?<=experts\.)\d+', '*', name.removeprefix(PEFT_PREFIX))
        sketch_by_name[shared_name] = sketch_by_name.get(shared_name, 0) + sketch
    return {name: sketch.tolist() for name, sketch in sketch_by_name.items()}


def measure(pipeline: Pipeline, routes: Path, replay_tolerance: float | None = None, balanced: bool = False) -> Json:
    """Run the step on this rank, and return its measurements as JSON.

    Args:
        pipeline: The rank's pipeline.
        routes: The file with the routers' scores. See `routing.py`.
        replay_tolerance: None to record the scores in `routes`, or the tolerance with which to replay them.
        balanced: Whether to turn balancing on.

    Returns:
        loss, grad_norm: The values that the trainer logged.
        micro_batches: The micro-batches per rank, first as configured and then as they were run.
        not_balanced: Why balancing had no effect, or None.
        true_norm: The norm of the complete gradients. It is missing under FSDP.
        miscounted: Only if `grad_norm` is not `true_norm`, the result of `gradients.find_miscounted_weights`.
        gradients, updates: Only on rank 0, a sketch for each weight. Under FSDP, `gradients` is empty.
    """
    # The rows are truncated to nearly the same length. So balancing would keep the usual assignment of rows, unless it
    # is allowed to make larger micro-batches.
    balance_tokens = 4 * pipeline.args.micro_batch_size * pipeline.args.max_length
    # Setting the variable would override the rules by which SWIFT_GUARD_FAST=1 leaves balancing off in the real job.
    if not (balanced and settings.BALANCE.is_implied()):
        os.environ[settings.BALANCE.name] = '1' if balanced else '0'
    os.environ[settings.BALANCE_TOKENS.name] = str(balance_tokens)

    def measure_trainer(trainer: Trainer, train: TrainFunction) -> Json:
        """Run the step on the prepared trainer, and collect the measurements."""
        save_routes = None
        if replay_tolerance is None:
            save_routes = routing.record(trainer, routes)
        else:
            routing.replay(trainer, routes, replay_tolerance)
        trainer_hooks.limit_loss_scale(trainer)
        loss_scale = float(trainer.optimizer.get_loss_scale())
        weights_before = gradients.export_weights(trainer)

        captured = _train_and_capture(trainer, train)
        if save_routes:
            save_routes()

        measured: Json = {
            'loss': trainer_hooks.metric_values(captured.logged_metrics, 'loss')[0],
            'grad_norm': trainer_hooks.metric_values(captured.logged_metrics, 'grad_norm')[0],
            'micro_batches': captured.micro_batch_counts,
            'not_balanced': speed_options.why_off(settings.BALANCE) if balanced else None,
        }
        updates = {name: weight - weights_before[name] for name, weight in gradients.export_weights(trainer).items()}

        complete_gradients: Tensors = {}
        if not gradients.uses_fsdp(trainer):
            exporter = gradients.GradientExporter(trainer)
            complete_gradients = {name: grad / loss_scale for name, grad in exporter.export(captured.gradients).items()}
            true_norm = gradients.total_norm(complete_gradients)
            measured['true_norm'] = true_norm
            norm_is_wrong = abs(measured['grad_norm'] - true_norm) > gradients.NORM_TOLERANCE * true_norm
            if any(all_gather_objects(norm_is_wrong)):  # the search needs all ranks
                measured['miscounted'] = gradients.find_miscounted_weights(trainer, captured.gradients, exporter)

        if dist.get_rank() == 0:
            measured['gradients'] = sketches(complete_gradients)
            measured['updates'] = sketches(updates)
        return measured

    return trainer_hooks.run_pipeline(pipeline, measure_trainer)


@dataclass
class _CapturedStep:
    """The gradients that one rank has captured during the compared training step."""

    micro_batch_counts: list[int]  # before the step, and at the optimizer's step. Balancing can change the number
    gradients: ByParameter = field(default_factory=dict)
    logged_metrics: list[Json] = field(default_factory=list)


def _train_and_capture(trainer: Trainer, train: TrainFunction) -> _CapturedStep:
    """Run the step without saving a checkpoint, and capture its gradients."""
    captured = _CapturedStep(micro_batch_counts=[trainer.args.num_microbatches])
    original_step = trainer.optimizer.step

    def capture_gradients() -> object:
        captured.micro_batch_counts.append(trainer.args.num_microbatches)
        # FSDP keeps only shards of the gradients. There, a wrong gradient is found through its update.
        if not gradients.uses_fsdp(trainer):
            captured.gradients.update(gradients.read_gradients(trainer))
        return original_step()

    with swapped(trainer, save_checkpoint=lambda: None), swapped(trainer.optimizer, step=capture_gradients):
        captured.logged_metrics = train()
    return captured


def balance_check(measured: Json, layout_check: Check) -> Check:
    """Report on balancing. `layout_check` has compared the balanced step, `measured`, with an unbalanced step."""
    if measured['not_balanced'] and settings.BALANCE.is_implied():
        return Check('balance', 'ok', f'{settings.FAST.as_set()} leaves balancing off: {measured["not_balanced"]}.')
    if measured['not_balanced']:
        return Check('balance', 'warning', f'Balancing has no effect: {measured["not_balanced"]}.')
    if layout_check.status != 'ok':
        return Check(
            'balance',
            'warning',
            'The step that failed the layout check was balanced. '
            f'To see whether balancing is the cause, {settings.BALANCE.how_to_turn_off()} and repeat the check.',
        )
    usual_count, balanced_count = measured['micro_batches'][:2]
    return Check(
        'balance',
        'ok',
        f'The compared step was balanced ({balanced_count} micro-batches per rank, and {usual_count} without '
        'balancing). It agrees with the unbalanced step on one rank.',
    )
